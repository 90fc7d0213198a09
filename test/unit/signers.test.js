/** Signed URLs that do not name their sandbox. They need no key, so what they cost is counted. */
import assert from 'node:assert/strict';
import { EventEmitter } from 'node:events';
import { test } from 'node:test';
import { setImmediate as nextTurn } from 'node:timers/promises';
import { RecentRecords } from '../../dist/api/lists/recent-records.js';
import { SandboxRoll } from '../../dist/api/lists/sandbox-roll.js';
import { Signers } from '../../dist/api/signers.js';
import { fileSignature } from '../../dist/domain/http/envd.js';
import { Keys } from '../../dist/domain/keys.js';
import { until } from '../support/wait.js';

const keys = new Keys('s'.repeat(32));
const idsOf = (count) => Array.from({ length: count }, (_, at) => `running${at}`);

function signersOf(known, live = known) {
  const cost = { tries: 0, lists: 0 };
  const roll = {
    known: () => known,
    live: async () => {
      cost.lists++;
      return live;
    },
  };
  const counting = {
    acceptedTokens: (kind, id) => {
      cost.tries++;
      return keys.acceptedTokens(kind, id);
    },
  };
  return { cost, signers: new Signers(roll, counting) };
}

function signedBy(sandboxId, more) {
  const query = new URLSearchParams({ path: '/a', ...more });
  query.set('signature', fileSignature(query, 'read', keys.envdToken(sandboxId)));
  return query;
}

test('a signature that is malformed or has expired costs no hash and no list', async () => {
  const { signers, cost } = signersOf(idsOf(100));
  for (const query of ['path=/a', 'signature=v1_short', `signature=v1_${'é'.repeat(43)}`]) {
    assert.equal(await signers.find(new URLSearchParams(query), 'GET'), undefined);
  }
  for (const signature_expiration of ['1', 'soon']) {
    await assert.rejects(signers.find(signedBy('running1', { signature_expiration }), 'GET'), {
      type: 'Unauthorized',
      message: 'signature is already expired',
    });
  }
  assert.deepEqual(cost, { tries: 0, lists: 0 });
});

test('a signer that only Temporal knows is found, and no sandbox is tried twice', async () => {
  const { signers, cost } = signersOf(idsOf(100), idsOf(101));
  assert.equal(await signers.find(signedBy('running100'), 'GET'), 'running100');
  assert.deepEqual(cost, { tries: 101, lists: 1 });
  assert.equal(await signers.find(signedBy('running100'), 'POST'), undefined);
});

test('however many forgeries arrive, each turn of the event loop tries few sandboxes, and few wait', async () => {
  const { signers, cost } = signersOf(idsOf(200));
  let outcomes;
  void Promise.allSettled(Array.from({ length: 300 }, () => signers.find(signedBy('nobody'), 'GET'))).then(
    (settled) => (outcomes = settled),
  );
  for (let before = 0; !outcomes; before = cost.tries) {
    await nextTurn();
    assert.ok(cost.tries - before <= 64, `${cost.tries - before} tries in one turn`);
  }
  assert.equal(outcomes.filter(({ reason }) => reason?.type === 'Busy').length, 300 - 256);
  assert.equal(await signers.find(signedBy('running7'), 'GET'), 'running7');
});

test('with over 5,000 live sandboxes, a URL must name its own, and none of them is read', async () => {
  let count = 5001;
  const searches = [];
  const workflows = Object.assign(new EventEmitter(), {
    async search(query) {
      searches.push(query);
      return [{ spec: { sandboxId: 'running1' } }];
    },
  });
  const signers = new Signers(
    new SandboxRoll({ count: async () => count }, workflows, new RecentRecords(workflows)),
    keys,
  );
  await assert.rejects(signers.find(signedBy('running1'), 'GET'), { type: 'BadRequest', message: /host name/ });
  assert.deepEqual(searches, []);
  count = 5000;
  assert.equal(await until('it looks again', () => signers.find(signedBy('running1'), 'GET')), 'running1');
});
