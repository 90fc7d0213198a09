/** One suite for a whole cluster, on every kind of store. test/unit/object-store.test.js has the one for the store alone. */
import assert from 'node:assert/strict';
import { after, before, describe, test } from 'node:test';
import { addToCounter, startCounter } from '../support/client.js';
import { Local } from '../support/local.js';
import { allResults, rlClient } from '../support/rl.js';
import { requireAllPassed, runSelfTest, startSite } from '../support/selftest.js';
import { storeKinds } from '../support/stores.js';
import { until } from '../support/wait.js';

for (const { kind, start, skip } of storeKinds) {
  describe(`a cluster on ${kind}`, { skip }, () => {
    let store;
    let site;
    let local;
    before(async () => {
      [store, site] = await Promise.all([start(), startSite()]);
      const settings = { COPPICE_HOSTS: '2', COPPICE_GC_GRACE_SECONDS: '0', COPPICE_BASE_MEMORY_MB: '256' };
      local = await Local.start({ ...settings, ...store.variables, ...site.variables });
    });
    after(async () => {
      await local?.destroy();
      await store?.stop();
    });

    test('passes the self-test', async () => {
      requireAllPassed(await runSelfTest(local.variables, site, '--rounds', '1'));
    });

    test('grades a rollout', async () => {
      const task = { id: 'mark', instruction: 'Make it.', verify: 'test -e mark', solution: 'touch mark' };
      const rollout = await rlClient(local).startRollout({ tasks: [task], policy: { type: 'oracle' }, groupSize: 2 });
      assert.deepEqual(
        (await allResults(rollout)).map(({ reward }) => reward),
        [1, 1],
      );
    });

    test('keeps a snapshot through a collection, for a host that never had it', async () => {
      const source = await local.create();
      const pid = await startCounter(source);
      await addToCounter(source, pid, 5);
      const { snapshotID } = await local.call('POST', `/sandboxes/${source.sandboxId}/snapshots?wait=durable`);
      const { hostId } = await local.record(source);
      await source.kill();
      await until('a collection deletes something', async () => (await local.collectGarbage()).result.objects > 0);
      const metadata = { 'coppice.selfTestOn': hostId === 'local-1' ? 'local-2' : 'local-1' };
      assert.equal(await addToCounter(await local.create({ metadata }, snapshotID), pid, 1), 6);
    });
  });
}
