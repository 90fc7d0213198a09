/** Captures that copy, against a model. A plain process stands in for the VMM. */
import assert from 'node:assert/strict';
import { spawn } from 'node:child_process';
import { randomBytes } from 'node:crypto';
import { readdirSync, readFileSync, rmSync, statSync, writeFileSync } from 'node:fs';
import { open, readFile } from 'node:fs/promises';
import { join } from 'node:path';
import { createInterface } from 'node:readline';
import { after, before, test } from 'node:test';
import { randomId } from '../../dist/domain/keys.js';
import { findMemory } from '../../dist/host/vmm/memory-layout.js';
import { maxOwnLayers } from '../../dist/storage/daemon/changes.js';
import { decodeSnapshot, layersOf } from '../../dist/storage/snapshot-file.js';
import { FolderStore } from '../../dist/storage/stores/folder-store.js';
import { BareDisks, writeAt } from '../support/bare-disks.js';
import { compile } from '../support/compile.js';
import { scratchFolder } from '../support/processes.js';
import { seededRandom } from '../support/property.js';
import { until } from '../support/wait.js';

const page = 4096;
/** Of the memory, only these are used. */
const pages = 512;
const memoryMb = 128;
const mappers = [];
let folder;
let mapper;
let store;
let home;
let away;
let base;

before(async () => {
  folder = scratchFolder();
  mapper = compile('mapper', folder);
  store = new FolderStore(join(folder, 'store'));
  home = await BareDisks.start(store);
  away = await BareDisks.start(store);
  const memory = randomBytes(pages * page);
  const disk = randomBytes(pages * page);
  const { vmId, diskMb } = await home.fromImage(disk);
  const dumpFile = join(home.host.paths.scratch, vmId);
  writeFileSync(dumpFile, memory);
  const machine = { cpuCount: 1, memoryMb, diskMb, platform: home.host.vms.driver.platform };
  base = { snapshotId: randomId(), memory, disk };
  await home.storage.call('capture', { ...requestFor(vmId, machine, base.snapshotId), memory: { dumpFile } });
  await home.publisher.publish(base.snapshotId);
});
after(async () => {
  for (const child of mappers) child.kill('SIGKILL');
  for (const each of [home, away]) await each?.host.destroy();
  rmSync(folder, { recursive: true });
});

function requestFor(vmId, machine, snapshotId, pinName = snapshotId) {
  const pin = { snapshotId, takenAt: Date.now(), publish: true, owner: { epoch: 1, generation: 1 } };
  return { vmId, machine, snapshotId, takenAt: pin.takenAt, deviceState: '', pins: { [pinName]: pin } };
}

class StandIn {
  vmId = randomId();

  static async start(disks, from) {
    const vm = Object.assign(new StandIn(), {
      disks,
      from,
      memory: Buffer.from(from.memory),
      disk: Buffer.from(from.disk),
    });
    vm.files = await disks.fetcher.withSnapshot(from.snapshotId, () =>
      disks.storage.call('attach', vm.vmId, from.snapshotId),
    );
    vm.process = spawn(mapper, [vm.files.memoryFile]);
    mappers.push(vm.process);
    vm.lines = createInterface({ input: vm.process.stdout })[Symbol.asyncIterator]();
    const address = Number((await vm.lines.next()).value);
    vm.folder = disks.poseAsVmm(vm.vmId, vm.process.pid);
    writeFileSync(join(vm.folder, 'memory.json'), JSON.stringify([{ page: 0, pages: memoryMb * 256, address }]));
    vm.unmapped = Buffer.from(from.memory);
    return vm;
  }

  async change(verb, first, count, byte = 0) {
    this.process.stdin.write(`${verb} ${first} ${count} ${byte}\n`);
    assert.equal((await this.lines.next()).value, 'done');
    const [from, to] = [first, first + count].map((index) => Math.min(index, pages) * page);
    if (verb === 'a') this.unmapped.fill(0, from, to);
    if (verb === 'w') this.memory.fill(byte, from, to);
    else this.unmapped.copy(this.memory, from, from, to);
  }

  async write(position, data) {
    await writeAt({ file: this.files.diskFile }, position, data);
    data.copy(this.disk, position);
  }

  #model() {
    return { snapshotId: randomId(), memory: Buffer.from(this.memory), disk: Buffer.from(this.disk) };
  }

  /** Gives what the snapshot must hold, or nothing if the daemon would not copy. */
  async copy({ upToMb = 128, runsOn = true } = {}) {
    const request = { vmId: this.vmId, memory: await findMemory(this.folder), upToMb, runsOn };
    return (await this.disks.storage.call('copyChanges', request)) ? this.#model() : undefined;
  }

  async commit(model, pinName) {
    await this.disks.storage.call('captureCopy', requestFor(this.vmId, this.files.machine, model.snapshotId, pinName));
    return model;
  }

  async checkpoint(pinName) {
    return this.commit(await this.copy(), pinName);
  }

  async hold() {
    const model = this.#model();
    const request = requestFor(this.vmId, this.files.machine, model.snapshotId);
    await this.disks.storage.call('capture', { ...request, memory: await findMemory(this.folder) });
    return model;
  }
}

async function assertHolds({ fetcher, storage }, { snapshotId, memory, disk }) {
  const vmId = randomId();
  const files = await fetcher.withSnapshot(snapshotId, () => storage.call('attach', vmId, snapshotId));
  const file = await open(files.memoryFile);
  const { buffer } = await file.read(Buffer.alloc(memory.length), 0, memory.length, 0).finally(() => file.close());
  assert.ok(buffer.equals(memory), 'the memory differs');
  assert.ok((await readFile(files.diskFile)).equals(disk), 'the disk differs');
  await storage.call('detach', vmId);
}

async function layersIn({ storage, host }, { snapshotId }) {
  await storage.call('awaitLocal', snapshotId);
  return layersOf(decodeSnapshot(readFileSync(join(host.paths.snapshots, snapshotId))));
}

/** In the layers that a snapshot has and the one before it lacks. */
async function newPages(disks, snapshot, earlier) {
  const old = await layersIn(disks, earlier);
  const added = (await layersIn(disks, snapshot)).filter((layerId) => !old.includes(layerId));
  const sizes = added.map((layerId) => statSync(join(disks.host.paths.layers, layerId)));
  return sizes.reduce((sum, { size, blocks }) => sum + Math.min(size, blocks * 512) / page, 0);
}

test('random writes, frees and abandoned copies between checkpoints read back right, here and on another host', async () => {
  const random = seededRandom();
  const below = (limit) => Math.floor(random() * limit);
  async function changeSome(vm) {
    for (let count = below(4); count > 0; count--) {
      const verb = 'wwwwwwda'[below(8)];
      await vm.change(verb, below(pages - 8), 1 + below(8), below(6));
      await vm.write(below((pages - 3) * page), randomBytes(1 + below(2 * page)));
    }
  }
  const taken = [base];
  for (const ending of ['pause', 'holder']) {
    const vm = await StandIn.start(home, taken.at(-1));
    for (let count = 0; count < 1.5 * maxOwnLayers; count++) {
      await changeSome(vm);
      const model = await vm.copy();
      // It runs on while the daemon writes.
      await changeSome(vm);
      if (count === 0 || random() < 0.9) taken.push(await vm.commit(model));
    }
    taken.push(await (ending === 'pause' ? vm.commit(await vm.copy({ runsOn: false })) : vm.hold()));
    await until('the VMM has been killed', () => vm.process.signalCode === 'SIGKILL');
  }
  for (const model of taken) await assertHolds(home, model);
  for (const model of [taken[1 + below(taken.length - 2)], taken.at(-1)]) {
    await home.publisher.publish(model.snapshotId);
    await assertHolds(away, model);
  }
});

test('a checkpoint, a pause and a holder store no page that the snapshot before has, and a checkpoint no zeros', async () => {
  for (const ending of ['pause', 'holder']) {
    const vm = await StandIn.start(home, base);
    await vm.change('w', 0, 100, 7);
    await vm.change('w', 100, 50, 0);
    await vm.write(0, randomBytes(20 * page));
    const first = await vm.checkpoint();
    await vm.change('w', 0, 100, 7);
    await vm.change('w', 10, 3, 8);
    await vm.write(page, randomBytes(2 * page));
    const second = await vm.checkpoint();
    await vm.change(...(ending === 'pause' ? ['w', 0, 1, 9] : ['d', 1, 149]));
    await vm.write(0, randomBytes(page));
    const third = await (ending === 'pause' ? vm.commit(await vm.copy({ runsOn: false })) : vm.hold());
    const stored = [
      await newPages(home, first, base),
      await newPages(home, second, first),
      await newPages(home, third, second),
    ];
    assert.deepEqual(stored, [120, 5, 2]);
  }
});

test('the layers, files and descriptors of a VM stay bounded however often it is checkpointed', async () => {
  const { paths, daemon } = home.host;
  const count = () =>
    [paths.layers, paths.snapshots, `/proc/${daemon.process.pid}/fd`].map((path) => readdirSync(path).length);
  const vm = await StandIn.start(home, base);
  const atFirst = count();
  let last;
  for (let index = 0; index < 5 * maxOwnLayers; index++) {
    await vm.change('w', index, 1, 1);
    await vm.write(index * page, randomBytes(page));
    last = await vm.checkpoint('latest');
  }
  const inherited = (await layersIn(home, base)).length;
  assert.ok((await layersIn(home, last)).length <= inherited + maxOwnLayers);
  const bounds = [maxOwnLayers, 1, 2];
  await until('the rest is gone', () => count().every((now, index) => now <= atFirst[index] + bounds[index]));
  await assertHolds(home, last);
});

test('a VM is not copied with too much dirty or written, after too much waste, or to stop after no checkpoint', async () => {
  const vm = await StandIn.start(home, base);
  assert.equal(await vm.copy({ runsOn: false }), undefined);
  await vm.change('w', 0, 200, 1);
  assert.ok(await vm.copy({ upToMb: 1 }));
  await vm.write(0, randomBytes(57 * page));
  assert.equal(await vm.copy({ upToMb: 1 }), undefined);
  await assert.rejects(vm.commit({ snapshotId: randomId() }), /no copy/);

  // Zeros, of which 32 MiB go free. The other 32 use up eight times the limit at the 18th.
  await vm.change('w', 0, 64 * 256, 0);
  let copies = 0;
  for (let model; copies < 30 && (model = await vm.copy({ upToMb: 70 })); copies++) await vm.commit(model, 'wasteful');
  assert.equal(copies, 18);
  await assertHolds(home, await vm.hold());
});

test('a checkpoint stores a page anew if it cannot compare it without the store', async (t) => {
  const cold = await BareDisks.start(store);
  t.after(() => cold.host.destroy());
  const warm = await StandIn.start(home, base);
  await warm.change('w', 400, 8, 4);
  const published = await warm.checkpoint();
  await home.publisher.publish(published.snapshotId);
  const vm = await StandIn.start(cold, published);
  // Anonymous pages are written without being read.
  await vm.change('a', 400, 8);
  await vm.change('w', 400, 8, 4);
  const model = await vm.checkpoint();
  assert.equal(await newPages(cold, model, published), 8);
  await assertHolds(cold, model);
});

test('a snapshot awaits no upload if it is only kept because a VM maps it or compares with it', async () => {
  const held = await (await StandIn.start(home, base)).hold();
  const last = await (await StandIn.start(home, held)).checkpoint();
  for (const { snapshotId } of [held, last]) {
    const awaitsUpload = async () => snapshotId in (await home.storage.call('unsaved'));
    await home.storage.call('awaitLocal', snapshotId);
    assert.ok(await awaitsUpload());
    // A pin counts until its file is gone, which happens in the background.
    await home.storage.call('unpin', snapshotId);
    await until('it does not count', async () => !(await awaitsUpload()));
    assert.equal((await home.storage.call('describe', snapshotId)).level, 'local');
  }
});

test('a holder that dies after the commit loses its snapshot, and one that has died before makes none', async () => {
  const early = await StandIn.start(home, base);
  const memory = await findMemory(early.folder);
  early.process.kill('SIGKILL');
  await until('it has died', () => early.process.signalCode);
  const request = requestFor(early.vmId, early.files.machine, randomId());
  await assert.rejects(home.storage.call('capture', { ...request, memory }), { type: 'VmLost' });
  const copy = { vmId: early.vmId, memory, upToMb: 128, runsOn: true };
  await assert.rejects(home.storage.call('copyChanges', copy), { type: 'VmLost' });
  assert.equal(await home.storage.call('describe', request.snapshotId), undefined);

  const late = await StandIn.start(home, base);
  // So much that its offload first waits for readers.
  await late.change('w', 0, memoryMb * 256, 1);
  const { snapshotId } = await late.hold();
  late.process.kill('SIGKILL');
  await until('it is lost', async () => !(await home.storage.call('describe', snapshotId)));
  assert.deepEqual((await home.storage.call('status')).holderIds, []);
});
