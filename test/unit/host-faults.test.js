/** Damaged files in a host's folders, and a store that refuses it. */
import assert from 'node:assert/strict';
import { randomBytes } from 'node:crypto';
import { existsSync, mkdirSync, readdirSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { readFile } from 'node:fs/promises';
import { join } from 'node:path';
import { afterEach, beforeEach, test } from 'node:test';
import { register } from 'prom-client';
import { CoppiceError } from '../../dist/domain/errors.js';
import { Captures } from '../../dist/host/snapshots/captures.js';
import { Uploader } from '../../dist/host/snapshots/uploader.js';
import { CaptureJournal } from '../../dist/host/snapshots/capture-journal.js';
import { Catalog } from '../../dist/storage/catalog/catalog.js';
import { Origins } from '../../dist/storage/remote/origins.js';
import { Publisher } from '../../dist/storage/remote/publisher.js';
import { FolderStore } from '../../dist/storage/stores/folder-store.js';
import { BareDisks, writeAt } from '../support/bare-disks.js';
import { scratchFolder } from '../support/processes.js';
import { until } from '../support/wait.js';

let folder;
let store;
let disks;
beforeEach(() => {
  [folder, disks] = [scratchFolder()];
  store = new FolderStore(folder);
});
afterEach(async () => {
  await disks?.host.destroy();
  rmSync(folder, { recursive: true });
});

async function save({ isPublished }) {
  disks ??= await BareDisks.start(store);
  const image = randomBytes(1 << 20);
  const disk = await disks.fromImage(image);
  const snapshotId = await disks.capture(disk);
  await disks.storage.call('awaitLocal', snapshotId);
  if (isPublished) await disks.publisher.publish(snapshotId);
  return { snapshotId, image, layer: join(disks.host.paths.layers, `image-${disk.vmId}`) };
}

async function assertReadable({ snapshotId, image }) {
  const disk = await disks.open(snapshotId);
  assert.ok((await readFile(disk.file)).equals(image));
  await disks.storage.call('detach', disk.vmId);
}

async function failures(direction, cause) {
  const { values = [] } = (await register.getSingleMetric('coppice_transfer_failures_total')?.get()) ?? {};
  return values.find(({ labels }) => labels.direction === direction && labels.cause === cause)?.value ?? 0;
}

function recordingLog() {
  const lines = [];
  const record = (fields, message) => lines.push({ ...fields, message });
  return { lines, warn: record, error: record };
}

test('a damaged or newer pin stops nothing, is reported, and keeps what it may claim', async () => {
  const damaged = await save({});
  const newer = await save({});
  const sound = await save({});
  const pinOf = ({ snapshotId }) => join(disks.host.paths.pins, snapshotId);
  writeFileSync(pinOf(damaged), 'damage');
  writeFileSync(pinOf(newer), readFileSync(pinOf(newer)).fill('2', 'coppice pin '.length, 'coppice pin 1'.length));
  await disks.restartDaemon();
  assert.deepEqual(Object.keys((await disks.storage.call('status')).pins), [sound.snapshotId]);
  assert.equal((await disks.storage.call('usage')).unreadableFiles, 2);
  assert.match(disks.host.daemon.stderr, new RegExp(`format 2.*${newer.snapshotId}`));
  for (const snapshot of [damaged, newer, sound]) await assertReadable(snapshot);
  await disks.storage.call('unpin', damaged.snapshotId);
  assert.ok(!existsSync(pinOf(damaged)));
});

test('a damaged snapshot file keeps its layers, while newer layers are still freed', async () => {
  const damaged = await save({});
  const sound = await save({});
  writeFileSync(join(disks.host.paths.snapshots, damaged.snapshotId), 'damage');
  await disks.restartDaemon();
  await assertReadable(sound);
  const later = await save({});
  await disks.storage.call('unpin', later.snapshotId);
  await until('the newer layer is freed', () => !existsSync(later.layer), 5000);
  assert.ok(existsSync(damaged.layer));
});

test('a snapshot with a damaged origin, marker or layer is uploaded or fetched again', async () => {
  const saved = [];
  for (let count = 0; count < 4; count++) saved.push(await save({ isPublished: true }));
  const [whole, evicted, removed, unmarked] = saved;
  for (const { layer } of [whole, evicted]) writeFileSync(`${layer}.origin`, 'damage');
  writeFileSync(`${evicted.layer}.partial`, '');
  rmSync(removed.layer);
  writeFileSync(join(disks.host.paths.snapshots, `${unmarked.snapshotId}.durable`), 'damage');
  mkdirSync(join(disks.host.paths.layers, 'f'.repeat(64)));
  await disks.restartDaemon();
  for (const snapshot of saved) await assertReadable(snapshot);
  await disks.publisher.publish(await disks.capture(await disks.open(whole.snapshotId)));
});

test('an origin that is damaged while the host runs fails its upload with the cause, and not the report', async () => {
  const parent = await save({ isPublished: true });
  const disk = await disks.open(parent.snapshotId);
  await writeAt(disk, 0, randomBytes(4096));
  const snapshotId = await disks.capture(disk);
  writeFileSync(`${parent.layer}.origin`, 'damage');
  const publisher = new Publisher(store, disks.storage, new Origins(disks.host.paths.layers), disks.host.paths);
  assert.ok((await publisher.roots()).snapshotIds.includes(snapshotId));
  const uploader = new Uploader('h', disks.storage, publisher, new Catalog(store), recordingLog());
  const failure = { type: 'Corrupt', message: /origin of layer image-/ };
  await assert.rejects(uploader.await({ snapshotId, level: 'durable' }, 5000), failure);
});

test('an upload that the store refuses is counted and goes on, and who waits for it gets the cause', async () => {
  const { snapshotId } = await save({});
  const log = recordingLog();
  store.put = () => Promise.reject(new CoppiceError('StoreRefused', 'AccessDenied'));
  const uploader = new Uploader('h', disks.storage, disks.publisher, new Catalog(store), log);
  const failure = { type: 'StoreRefused', message: /AccessDenied/ };
  await assert.rejects(uploader.await({ snapshotId, level: 'durable' }, 5000), failure);
  await disks.storage.call('pin', 'sandbox-s', {
    snapshotId,
    takenAt: 1,
    publish: true,
    owner: { epoch: 1, generation: 1 },
  });
  uploader.pinned('sandbox-s');
  await until('the refusal is counted', () => failures('up', 'StoreRefused'), 10_000);
  assert.match(log.lines[0].err.message, /AccessDenied/);
  delete store.put;
  await until('it is recorded', async () => (await new Catalog(store).checkpoints.get('s'))?.snapshotId === snapshotId);
});

test('a fetch that the store refuses is counted, and its read waits', async () => {
  const snapshot = await save({ isPublished: true });
  writeFileSync(`${snapshot.layer}.partial`, '');
  await disks.restartDaemon();
  store.getRange = () => Promise.reject(new CoppiceError('StoreRefused', 'AccessDenied'));
  const reading = assertReadable(snapshot);
  await until('the refusal is counted', () => failures('down', 'StoreRefused'), 10_000).finally(
    () => delete store.getRange,
  );
  await reading;
});

test('a damaged or newer journal entry is reported, and its VM is thawed and goes on with the rest', async () => {
  const entries = { torn: '{"form', empty: '{}', nothing: 'null', newer: '{"format":2}' };
  for (const [name, content] of Object.entries(entries)) writeFileSync(join(folder, name), content);
  mkdirSync(join(folder, 'folder'));
  const damaged = [...Object.keys(entries), 'folder'].sort();
  const whole = [...damaged, 'sound'].map((sandboxId) => ({ vmId: sandboxId, tenant: { sandboxId } }));
  const thawed = [];
  const connected = [];
  const log = recordingLog();
  await new Captures({
    log,
    journal: new CaptureJournal(folder),
    vms: {
      survey: async () => ({ whole, dead: [] }),
      handle: (vmId) => vmId,
      driver: { thaw: (vmId) => thawed.push(vmId) },
    },
    sandboxes: { on() {}, adopt: (vm) => ({ vm, ...vm.tenant }), connect: ({ vm }) => connected.push(vm.vmId) },
  }).recover();
  assert.deepEqual([thawed, connected], [damaged, [...damaged, 'sound']]);
  assert.deepEqual(log.lines.map(({ sandboxId }) => sandboxId).sort(), damaged);
  assert.deepEqual(readdirSync(folder), []);
});
