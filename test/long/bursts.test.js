/** What a host does when many calls of one kind come together. */
import assert from 'node:assert/strict';
import { after, afterEach, before, test } from 'node:test';
import { StorageClient } from '../../dist/storage/daemon/client.js';
import { sh } from '../support/client.js';
import { Local } from '../support/local.js';
import { sleep, until } from '../support/wait.js';

let local;
before(async () => (local = await Local.start({ COPPICE_SPARE_VMS: '1' })));
afterEach(() => local.killAll());
after(() => local?.destroy());

test('of 14 pauses at once, no more than 8 hold memory at any time', async (t) => {
  const sandboxes = await local.fork(await local.create(), 14);
  await Promise.all(sandboxes.map((sandbox) => sh(sandbox, 'dd if=/dev/zero of=/dev/shm/dirty bs=1M count=140')));
  const storage = await StorageClient.connect(local.paths.socket, 1000);
  t.after(() => storage.close());
  let most = 0;
  let isOver = false;
  const pausing = Promise.all(sandboxes.map((sandbox) => sandbox.pause())).finally(() => (isOver = true));
  for (; !isOver; await sleep(10)) most = Math.max(most, (await storage.call('status')).holderIds.length);
  await pausing;
  t.diagnostic(`at most ${most}`);
  assert.ok(most > 0 && most <= 8);
});

test('while the host has all the holders that it may, a checkpoint in place goes ahead, and a larger one waits', async (t) => {
  const [small, large, ...others] = await local.fork(await local.create(), 14);
  const dirty = 'dd if=/dev/zero of=/dev/shm/dirty bs=1M count=140';
  await Promise.all([large, ...others].map((sandbox) => sh(sandbox, dirty)));
  const storage = await StorageClient.connect(local.paths.socket, 1000);
  t.after(() => storage.close());
  const vmIdOf = ({ sandboxId }) => local.vms().find((vm) => vm.sandboxId === sandboxId).vmId;
  const before = [small, large].map(vmIdOf);
  const pausing = Promise.all(others.map((sandbox) => sandbox.pause()));
  await until('it has 8', async () => (await storage.call('status')).holderIds.length === 8);
  const order = [];
  await Promise.all(
    Object.entries({ large, small }).map(([name, each]) => local.checkpoint(each, 'held').then(() => order.push(name))),
  );
  await pausing;
  assert.deepEqual([await sh(small, 'echo fine'), await sh(large, 'wc -c < /dev/shm/dirty')], ['fine', `${140 << 20}`]);
  assert.deepEqual([order[0], vmIdOf(small)], ['small', before[0]]);
  assert.ok(local.vms().some(({ sandboxId, vmId }) => sandboxId === large.sandboxId && vmId !== before[1]));
});

test('a snapshot that is much in demand gets no spare, where a template does', async () => {
  const { snapshotId } = await (await local.create()).createSnapshot();
  const wasSpare = async (name) => {
    const sandbox = await local.create({}, name);
    const { logs } = await local.call('GET', `/v2/sandboxes/${sandbox.sandboxId}/logs`);
    await sandbox.kill();
    return logs.some(({ message }) => message.includes('spare'));
  };
  for (let spares = 0; spares < 3; spares++) {
    await until('the template gives a spare', async () => {
      await sleep(5000);
      const ofSnapshot = await wasSpare(snapshotId);
      const ofTemplate = await wasSpare('base');
      return ofTemplate && { ofSnapshot };
    }).then(({ ofSnapshot }) => assert.equal(ofSnapshot, false));
  }
});

test('of 300 creates with room for 4, the rest are refused, a kill is served, and only the acknowledged remain', async (t) => {
  const small = await Local.start({ COPPICE_HOST_MEMORY_MB: '2048', COPPICE_OVERCOMMIT: '1' });
  t.after(() => small.destroy());
  const bystander = await small.create();
  const create = () => small.request('POST', '/v2/sandboxes', { templateID: 'base', timeout: 3600 });
  const burst = Promise.all(Array.from({ length: 300 }, create));
  await until('the host is full', () => small.vms().length >= 4);
  assert.ok(await bystander.kill());
  const answers = await burst;
  assert.deepEqual(
    answers.filter(({ status }) => ![201, 429, 503].includes(status)),
    [],
  );
  const acknowledged = answers.flatMap(({ body }) => body.sandboxID ?? []).sort();
  assert.equal(acknowledged.length, 4);
  await sleep(5000);
  const listed = (await small.call('GET', '/v2/sandboxes')).map(({ sandboxID }) => sandboxID);
  assert.deepEqual([listed.sort(), small.vms().length], [acknowledged, 4]);
});
