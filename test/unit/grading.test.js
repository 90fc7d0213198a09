import assert from 'node:assert/strict';
import { rmSync } from 'node:fs';
import { test } from 'node:test';
import { fallsShortOf } from '../../dist/domain/rl/outcomes.js';
import { whyTestsDidNotRun } from '../../dist/domain/rl/unrun-tests.js';
import { Baselines } from '../../dist/storage/rl/baselines.js';
import { FolderStore } from '../../dist/storage/stores/folder-store.js';
import { scratchFolder } from '../support/processes.js';

test('a verifier is said not to have run its tests only on evidence', () => {
  const noPackage = 'ERROR: No matching distribution found for pytest';
  for (const output of [
    '/tests/test.sh: line 9: uvx: command not found\r\n',
    '/usr/bin/python3: No module named pytest',
    '\x1b[33m===== no tests ran in 0.01s =====\x1b[0m',
    `Collecting pytest\n${noPackage}`,
  ]) {
    assert.match(whyTestsDidNotRun(output), /not to have run its tests: \S/, output);
  }
  for (const output of [
    '',
    'solve.sh: line 1: frobnicate: command not found',
    'bash: cargo: command not found\n==== 2 failed, 1 passed in 0.31s ====',
    'FAIL\texample.com/pkg [build failed]',
    `${noPackage}\n${'checking\n'.repeat(30)}`,
  ]) {
    assert.equal(whyTestsDidNotRun(output), undefined, output);
  }
});

test('an agent is blamed only for lacking what the untouched set-up got', () => {
  const blamedUnder = (verdict) => ['reward', 'map', 'nothing', 'fall'].filter((each) => fallsShortOf(verdict, each));
  assert.deepEqual(blamedUnder({ reward: null, rewards: null }), ['reward', 'map']);
  assert.deepEqual(blamedUnder({ reward: null, rewards: { a: 1, b: 0 } }), ['reward']);
  assert.deepEqual(blamedUnder({ reward: 0, rewards: { reward: 0 } }), []);
});

test("one episode grades a task's untouched set-up, and another takes over if that one is gone", async (t) => {
  const home = scratchFolder();
  t.after(() => rmSync(home, { recursive: true }));
  const baselines = new Baselines(new FolderStore(home));
  const planOf = (snapshotId, install) => ({
    taskId: 'task',
    agent: { install },
    environment: { snapshot: { snapshotId }, setupMs: 1 },
    verifier: { collectMs: 1, timeoutMs: 1 },
  });
  const claim = (id, isOpen = true, plan = planOf('built')) => baselines.claim(plan, id, async () => isOpen);

  const answers = await Promise.all(['a', 'b', 'c'].map((id) => claim(id)));
  assert.deepEqual(answers.sort(), ['taken', 'taken', 'yours']);
  assert.equal(await claim('d', false), 'yours');
  await baselines.settle(planOf('built'), 'd');
  assert.equal(await claim('e'), 'yours');
  await baselines.settle(planOf('built'), 'e', 'reward');
  assert.equal(await claim('f', false), 'reward');
  assert.equal(await claim('f', true, planOf('built anew')), 'yours');
  assert.equal(await claim('f', true, planOf('built', { command: 'pip install x' })), 'yours');
});
