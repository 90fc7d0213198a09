import assert from 'node:assert/strict';
import { test } from 'node:test';
import { runChaos } from '../chaos/chaos.js';
import { Tracked } from '../chaos/model.js';
import { seed } from '../support/property.js';
import { findSeaweed, withoutSeaweed } from '../support/tools.js';

test('the checker objects to a rollback that was not reported, or that goes behind a durable checkpoint', () => {
  const tracked = new Tracked('box', ['old']);
  tracked.mayHold('saved');
  assert.equal(tracked.observe('saved', 0), undefined);
  tracked.madeDurable();
  tracked.mayHold('new');
  assert.equal(tracked.observe('new', 0), undefined);
  assert.match(tracked.observe('saved', 0), /holds saved/);
  assert.equal(tracked.observe('saved', 1), undefined);
  assert.match(tracked.observe('old', 1), /holds old/);
});

test('a short run of chaos', { skip: !findSeaweed() && withoutSeaweed }, async (t) => {
  const firstFaults = ['fill a disk', 'restart a host with another lease', 'damage a record'];
  const counts = await runChaos({ seed, operations: 48, faults: 7, rollouts: 1, firstFaults });
  t.diagnostic(JSON.stringify(counts));
  assert.ok(counts.acknowledged >= 20 && counts.reads >= 20);
  assert.equal(counts.episodes, 4);
  assert.ok(Object.keys(counts.hints).length > 1, 'hints met different fates');
});
