/** Signed URLs that do not name their sandbox. They need no key, so what they cost is counted. */
import assert from 'node:assert/strict';
import { EventEmitter } from 'node:events';
import { test } from 'node:test';
import { setImmediate as nextTurn } from 'node:timers/promises';
import { Router } from '../../dist/api/router.js';
import { fileSignature } from '../../dist/domain/http/envd.js';
import { Keys } from '../../dist/domain/keys.js';

const keys = new Keys('s'.repeat(32));
const recordsOf = (count, state = 'running') =>
  Array.from({ length: count }, (_, at) => ({ spec: { sandboxId: `${state}${at}` }, status: { state } }));

function routerOf(known, live = known) {
  const cost = { tries: 0, lists: 0 };
  const index = {
    known: () => known,
    live: async () => {
      cost.lists++;
      return live;
    },
  };
  const counting = {
    envdToken: (id) => {
      cost.tries++;
      return keys.envdToken(id);
    },
  };
  return { cost, router: new Router(new EventEmitter(), index, undefined, undefined, counting) };
}

function signedBy(sandboxId, more) {
  const query = new URLSearchParams({ path: '/a', ...more });
  query.set('signature', fileSignature(query, 'read', keys.envdToken(sandboxId)));
  return query;
}

test('a signature that is malformed or has expired costs no hash and no list', async () => {
  const { router, cost } = routerOf(recordsOf(100));
  for (const query of ['path=/a', 'signature=v1_short', `signature=v1_${'é'.repeat(43)}`]) {
    assert.equal(await router.findSigner(new URLSearchParams(query), 'GET'), undefined);
  }
  for (const signature_expiration of ['1', 'soon']) {
    await assert.rejects(router.findSigner(signedBy('running1', { signature_expiration }), 'GET'), {
      type: 'Unauthorized',
      message: 'signature is already expired',
    });
  }
  assert.deepEqual(cost, { tries: 0, lists: 0 });
});

test('a signer that only Temporal knows is found, and no sandbox is tried twice', async () => {
  const { router, cost } = routerOf(recordsOf(100), recordsOf(101));
  assert.equal(await router.findSigner(signedBy('running100'), 'GET'), 'running100');
  assert.deepEqual(cost, { tries: 101, lists: 1 });
  assert.equal(await router.findSigner(signedBy('running100'), 'POST'), undefined);
});

test('however many forgeries arrive, each turn of the event loop tries few sandboxes, and few wait', async () => {
  const { router, cost } = routerOf(recordsOf(200));
  let outcomes;
  void Promise.allSettled(Array.from({ length: 300 }, () => router.findSigner(signedBy('nobody'), 'GET'))).then(
    (settled) => (outcomes = settled),
  );
  for (let before = 0; !outcomes; before = cost.tries) {
    await nextTurn();
    assert.ok(cost.tries - before <= 64, `${cost.tries - before} tries in one turn`);
  }
  assert.equal(outcomes.filter(({ reason }) => reason?.type === 'Busy').length, 300 - 256);
  assert.equal(await router.findSigner(signedBy('running7'), 'GET'), 'running7');
});

test('with over 5,000 live sandboxes, a URL must name its own', async () => {
  const { router, cost } = routerOf(recordsOf(5001));
  await assert.rejects(router.findSigner(signedBy('running1'), 'GET'), { type: 'BadRequest', message: /host name/ });
  assert.equal(cost.tries, 0);
  const mostlyEnded = routerOf([...recordsOf(5001, 'killed'), ...recordsOf(2)]).router;
  assert.equal(await mostlyEnded.findSigner(signedBy('running1'), 'GET'), 'running1');
});
