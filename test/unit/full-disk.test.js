/** The storage daemon on a disk that fills. The test reads and writes the files that a VMM would. */
import assert from 'node:assert/strict';
import { randomBytes } from 'node:crypto';
import { closeSync, openSync, readFileSync, rmSync, truncateSync } from 'node:fs';
import { readFile } from 'node:fs/promises';
import { join } from 'node:path';
import { after, afterEach, before, test } from 'node:test';
import { createLogger } from '../../dist/domain/process/log.js';
import { Uploader } from '../../dist/host/snapshots/uploader.js';
import { Catalog } from '../../dist/storage/catalog/catalog.js';
import { monotonicMs } from '../../dist/storage/daemon/protocol.js';
import { FolderStore } from '../../dist/storage/stores/folder-store.js';
import { BareDisks, writeAt } from '../support/bare-disks.js';
import { isStopped } from '../support/copies.js';
import { Child, repository, scratchFolder } from '../support/processes.js';
import { SmallDisk } from '../support/small-disk.js';
import { sleep, timeScale, until } from '../support/wait.js';

const mb = 2 ** 20;
const folder = scratchFolder();
const store = new FolderStore(folder);
const image = randomBytes(4 * mb);
let disks;
let storage;
let layers;
let snapshots;
let base;

before(async () => {
  disks = await BareDisks.start(store, { COPPICE_DISK_WAIT_SECONDS: String(3 * timeScale) });
  ({ storage } = disks);
  layers = new SmallDisk(disks.host.paths.layers, 100);
  snapshots = new SmallDisk(disks.host.paths.snapshots, 4);
  // A dump becomes a layer by a rename, so it must be on the same disk.
  disks.host.paths = { ...disks.host.paths, scratch: layers.folder };
  base = await disks.capture(await disks.fromImage(image));
  await disks.publisher.publish(base);
});
afterEach(async () => {
  for (const disk of [layers, snapshots]) disk.makeRoom();
  for (const vmId of (await storage.call('status')).vmIds) await storage.call('detach', vmId);
});
after(async () => {
  for (const disk of [layers, snapshots]) disk.unmount();
  await disks.host.destroy();
  rmSync(folder, { recursive: true });
});

/** Returns once the write is held. */
async function hold(disk, position, data) {
  const writing = writeAt(disk, position, data);
  writing.catch(() => {});
  await Promise.race([
    until('the write is held', () => storage.call('isOverQuota', disk.vmId), 10_000),
    writing.then(() => assert.fail('The write was not held')),
  ]);
  return { writing };
}

const patched = (position, data) => Buffer.from(image).fill(data, position, position + data.length);

test('a write waits for room, shows meanwhile, and holds up no read and no lease', async () => {
  const disk = await disks.open(base);
  const other = await disks.open(base);
  const data = randomBytes(300_000);
  layers.fill();
  const { writing } = await hold(disk, 1000, data);
  assert.equal((await storage.call('usage')).vmsWaitingForDisk, 1);
  await disks.host.daemon.awaitOutput(/holding the writes of a VM/);
  assert.ok((await readFile(other.file)).equals(image));
  await storage.call('renewLease', monotonicMs() + 24 * 3600_000);
  layers.makeRoom();
  await writing;
  assert.ok((await readFile(disk.file)).equals(patched(1000, data)));
  await until('it no longer shows', async () => (await storage.call('usage')).vmsWaitingForDisk === 0);
});

test("a lapse of the lease stops a guest even while its VMM's first thread waits for a file", async (t) => {
  const disk = await disks.open(base);
  layers.fill();
  const program = `
    const { openSync, writeSync } = require('node:fs');
    const guest = "setInterval(() => require('node:fs').writeSync(1, 'tick'), 10)";
    new (require('node:worker_threads').Worker)(guest, { eval: true }).once('online', () => {
      writeSync(openSync(process.argv[1], 'r+'), Buffer.alloc(300_000, 1));
    });`;
  const vmm = new Child([process.execPath, '-e', program, disk.file]);
  const renew = (ms) => storage.call('renewLease', monotonicMs() + ms);
  t.after(() => Promise.all([renew(24 * 3600_000), storage.call('detach', disk.vmId), vmm.kill()]));
  const { pid } = vmm.process;
  disks.poseAsVmm(disk.vmId, pid);
  await until('the write is held', () => storage.call('isOverQuota', disk.vmId));
  await vmm.awaitOutput(/tick/);

  await renew(0);
  await until('it has stopped', () => isStopped(pid), 2000);
  // What it wrote before may still be in the pipe.
  await sleep(100);
  const written = vmm.stdout.length;
  await sleep(200);
  assert.equal(vmm.stdout.length, written);
  assert.ok(await storage.call('isOverQuota', disk.vmId));
  await renew(24 * 3600_000);
  await until('the guest runs again', () => vmm.stdout.length > written);
});

test('removing a VM ends its held write', async () => {
  const disk = await disks.open(base);
  layers.fill();
  const { writing } = await hold(disk, 0, randomBytes(4096));
  await storage.call('detach', disk.vmId);
  await assert.rejects(writing, { code: 'EIO' });
  assert.equal((await storage.call('usage')).diskFaults, 0);
});

test('a freeze lets a held write finish, and its capture fails until there is room, losing nothing', async () => {
  const disk = await disks.open(base);
  const data = randomBytes(300_000);
  layers.fill();
  const { writing } = await hold(disk, 1000, data);
  await storage.call('expectFreeze', disk.vmId, 60_000);
  await writing;
  await assert.rejects(disks.capture(disk), { type: 'NoDiskSpace' });
  await storage.call('expectFreeze', disk.vmId, 0);
  assert.ok((await readFile(disk.file)).equals(patched(1000, data)));
  // A later write to the same place must not be overtaken by the one in memory.
  randomBytes(5000).copy(data);
  const later = await hold(disk, 1000, data.subarray(0, 5000));
  layers.makeRoom();
  await later.writing;
  assert.ok((await readFile((await disks.open(await disks.capture(disk))).file)).equals(patched(1000, data)));
});

test('past the limit the VM that wrote most is given up, and the room that it leaves saves the others', async () => {
  const small = await disks.open(base);
  const large = await disks.open(base);
  await writeAt(large, 0, randomBytes(3 * mb));
  layers.fill();
  const doomed = await hold(large, 3 * mb, randomBytes(4096));
  const spared = await hold(small, 0, randomBytes(4096));
  await assert.rejects(doomed.writing, { code: 'EIO' });
  assert.match(await storage.call('diskFault', large.vmId), /disk stayed full/);
  await assert.rejects(disks.capture(large), { type: 'VmLost' });
  await storage.call('detach', large.vmId);
  await spared.writing;
});

test('any other error of a disk ends its VM, which cannot then be captured', async () => {
  const disk = await disks.open(base);
  await writeAt(disk, 0, randomBytes(mb));
  truncateSync(join(layers.folder, `disk-${disk.vmId}`));
  await assert.rejects(readFile(disk.file), { code: 'EIO' });
  await assert.rejects(disks.capture(disk), { type: 'VmLost', message: /Input\/output error/ });
});

test('pages from the store are read with no room to cache them', { timeout: 60_000 * timeScale }, async () => {
  const elsewhere = await BareDisks.start(store);
  const content = randomBytes(4 * mb);
  const snapshotId = await elsewhere.capture(await elsewhere.fromImage(content));
  await elsewhere.publisher.publish(snapshotId).finally(() => elsewhere.host.destroy());
  const disk = await disks.open(snapshotId);
  layers.fill();
  assert.ok((await readFile(disk.file)).equals(content));
});

test('a snapshot that finds no room is saved later, and who waits meanwhile is told why', async () => {
  const disk = await disks.open(base);
  snapshots.fill();
  const call = { snapshotId: await disks.capture(disk), level: 'local' };
  const uploader = new Uploader('h', storage, disks.publisher, new Catalog(store), createLogger('test', 'error'));
  await until('a save has failed', async () => (await storage.call('usage')).saveFailures > 0, 10_000);
  await assert.rejects(uploader.await(call, 200), { type: 'Unavailable', message: /no space left/ });
  snapshots.makeRoom();
  await uploader.await(call, 60_000);
});

test('a log goes on after a full disk, however much was logged meanwhile', async () => {
  const [log, ballast] = ['log.txt', 'ballast'].map((name) => join(layers.folder, name));
  const script = `
    import { rmSync } from 'node:fs';
    import { createLogger } from './dist/domain/process/log.js';
    const log = createLogger('test', 'info');
    for (let line = 0; line < 1500; line++) log.info('during'.repeat(150));
    rmSync(process.argv[1]);
    for (let line = 0; line < 2; line++) log.info('afterwards'.repeat(150));`;
  const file = openSync(log, 'a');
  layers.fill();
  const options = { cwd: repository, stdio: ['ignore', 'ignore', file] };
  const { status } = await new Child([process.execPath, '--input-type=module', '-e', script, ballast], {}, options)
    .closed;
  closeSync(file);
  assert.deepEqual([status, readFileSync(log, 'utf8').includes('afterwards')], [0, true]);
});
