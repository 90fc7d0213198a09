/** VMMs that are started ahead, and the loader that uses them. It runs on whichever driver this machine uses. */
import assert from 'node:assert/strict';
import { existsSync, readdirSync, readFileSync, readlinkSync } from 'node:fs';
import { join } from 'node:path';
import { after, before, test } from 'node:test';
import { randomId } from '../../dist/domain/keys.js';
import { Guest } from '../../dist/host/guest/guest.js';
import { runProgram } from '../../dist/host/network/programs.js';
import { Admission } from '../../dist/host/sandboxes/admission.js';
import { Loader } from '../../dist/host/vmm/loader.js';
import { Standbys } from '../../dist/host/vmm/standbys.js';
import { BareHost, run } from '../support/bare-host.js';
import { standbysIn, vmsOf } from '../support/processes.js';
import { sleep, timeScale, until } from '../support/wait.js';

let host;
let template;
before(async () => {
  host = await BareHost.start();
  template = await host.boot({ cpuCount: 1, memoryMb: 256 });
});
after(() => host?.destroy());

const folders = () => readdirSync(host.paths.vms);
const procOf = (vmId) => `/proc/${host.vms.pidOf(vmId)}`;

/** By default, time passes so slowly for it that nothing announced is ever forgotten. */
function pool(t, maxStandbys, { capacityMb = 8192, slowdown = 1000 } = {}) {
  const { vms, networks } = host;
  const warnings = [];
  const admission = new Admission(capacityMb, 1, () => vms.stayingPids());
  const standbys = new Standbys({
    vms,
    networks,
    admission,
    maxStandbys,
    timeScale: slowdown,
    log: { warn: (w) => warnings.push(w) },
  });
  admission.makeRoom = () => standbys.clear();
  const loader = new Loader({ vms, networks, standbys });
  t.after(async () => {
    standbys.clear();
    try {
      await until('no VMM is left', () => folders().length === 0, 10_000);
    } finally {
      await Promise.all(folders().map((vmId) => vms.remove(vmId)));
    }
    assert.deepEqual(
      warnings.filter(({ cause }) => !cause.includes('Bad network rules')),
      [],
    );
  });
  const waiting = () =>
    standbysIn(host.paths).filter((vmId) => existsSync(join(host.paths.vms, vmId, 'jail/root/control')));
  return {
    admission,
    loader,
    awaitStandbys: (count) => until(`${count} wait`, () => waiting().length === count && waiting(), 20_000),
    announce: (count) => loader.expect({ machine: template.machine, egress: undefined, count }),
    async run(loaded) {
      const { vmId, attachment, slot } = loaded;
      const { machine } = attachment;
      await loader.run(loaded, { machine, sandboxId: randomId() });
      const vm = { vmId, machine, guest: new Guest(randomId()), handle: vms.handle(vmId, machine) };
      host.connect(vm);
      await vm.guest.ready;
      return { ...vm, remove: () => host.remove(vm).finally(() => slot.close()) };
    },
  };
}

function mappingOf(vmId) {
  const [, mode, device, inode] = / (\S{4}) 0+ (\S+) (\d+) +\/memory$/m.exec(
    readFileSync(`${procOf(vmId)}/maps`, 'utf8'),
  );
  return { mode, device, inode };
}

test('standbys take a snapshot that is younger than they are, share its memory file, and are replaced', async (t) => {
  const { loader, announce, awaitStandbys, run: runVm } = pool(t, 2);
  const source = await host.restore(template);
  const digest = await run(source, 'head -c 1M /dev/urandom | tee /dev/shm/a /root/a | md5sum; sync');
  const diskSize = await run(source, 'cat /sys/block/vda/size');
  announce(5);
  const ids = await awaitStandbys(2);
  for (const vmId of ids) assert.equal(existsSync(`${procOf(vmId)}/root/disk`), false);
  assert.deepEqual(
    vmsOf(host.dataDir, 'bare').map(({ vmId }) => vmId),
    [source.vmId],
  );
  const snapshot = await host.capture(source);

  const loaded = await Promise.all([0, 1, 2].map(() => loader.load(snapshot)));
  assert.deepEqual(
    loaded.map(({ vmId }) => ids.includes(vmId)),
    [true, true, false],
  );
  assert.equal(new Set(loaded.map(({ vmId }) => readlinkSync(`${procOf(vmId)}/ns/net`))).size, 3);
  for (const { vmId } of loaded) {
    assert.deepEqual(mappingOf(vmId), { ...mappingOf(loaded[2].vmId), mode: 'rw-p' });
    const mounts = readFileSync(`${procOf(vmId)}/mountinfo`, 'utf8');
    assert.match(mounts, / \/memory ro,nosuid,nodev\S* - fuse/);
    assert.match(mounts, new RegExp(`/disk-${vmId} /disk rw,nosuid,nodev,noexec\\S* - fuse`));
  }
  await loader.discard(loaded.pop());
  const check = 'echo 1 > /proc/sys/vm/drop_caches; md5sum < /dev/shm/a; md5sum < /root/a; cat /sys/block/vda/size';
  for (const each of loaded) {
    const vm = await runVm(each);
    assert.equal(await run(vm, `${check}; : > /dev/shm/a; : > /root/a; sync`), `${digest}\n${digest}\n${diskSize}`);
    await vm.remove();
  }
  assert.deepEqual(
    (await awaitStandbys(2)).filter((vmId) => ids.includes(vmId)),
    [],
  );
  await host.remove(source);
});

test('a VM that is loaded has no record, and its guest does nothing until it is run', async (t) => {
  const { loader, run: runVm } = pool(t, 0);
  const loaded = await loader.load(template);
  const writtenKb = () =>
    /\/memory\n[^]*?^Anonymous: +(\d+)/m.exec(readFileSync(`${procOf(loaded.vmId)}/smaps`, 'utf8'))[1];
  const atFirst = writtenKb();
  await sleep(1000);
  assert.equal(writtenKb(), atFirst);
  assert.equal(existsSync(join(host.paths.vms, loaded.vmId, 'vm.json')), false);
  const vm = await runVm(loaded);
  assert.equal(await run(vm, 'dmesg | grep -ciE "lockup|stall|unstable" || :'), '0');
  assert.ok(Number(writtenKb()) > Number(atFirst));
  await vm.remove();
  assert.deepEqual(folders(), []);
});

test("a standby gets the sandbox's rules, and one that has died or cannot be used leaves nothing", async (t) => {
  const { loader, announce, awaitStandbys } = pool(t, 4);
  announce(4);
  const ids = await awaitStandbys(4);
  const egress = { allowOut: [], denyOut: ['198.51.100.7'] };
  const loaded = await loader.load({ ...template, egress });
  assert.ok(ids.includes(loaded.vmId));
  assert.match(
    await runProgram(['nsenter', `--net=${procOf(loaded.vmId)}/ns/net`, 'nft', 'list', 'ruleset']),
    /198\.51\.100\.7/,
  );
  await loader.discard(loaded);

  await assert.rejects(
    loader.load({ ...template, egress: { allowOut: [], denyOut: ['; flush'] } }),
    /Bad network rules/,
  );
  await assert.rejects(loader.load({ ...template, snapshotId: randomId() }), { type: 'SnapshotNotHere' });
  const dead = ids.filter((vmId) => host.vms.isAlive(vmId));
  assert.equal(dead.length, 1);
  for (const vmId of dead) host.vms.signal(vmId, 'SIGKILL');
  await until('they have died', () => !dead.some((vmId) => host.vms.isAlive(vmId)));
  await loader.discard(await loader.load(template));
  assert.deepEqual((await host.storage.call('status')).vmIds, []);
});

test('a snapshot of another size than was announced gets a VMM of its own size', async (t) => {
  const { loader, awaitStandbys, run: runVm } = pool(t, 1);
  const machine = { ...template.machine, memoryMb: 128 };
  loader.expect({ machine, count: 1 });
  const [vmId] = await awaitStandbys(1);
  const vm = await runVm(await loader.load({ ...template, machine }));
  assert.equal(folders().includes(vmId), false);
  assert.equal(await run(vm, 'echo runs'), 'runs');
  await vm.remove();
});

test('standbys count as memory in use, and give way at once to a start that needs it', async (t) => {
  const { admission, announce, awaitStandbys } = pool(t, 8, { capacityMb: 2048 });
  announce(2);
  await awaitStandbys(2);
  // One that is still starting can only be removed afterwards.
  await sleep(1000 * timeScale);
  await until('they are counted', () => admission.report().roomMb < 2048);
  admission.admit('large', 2048);
  await until('they have gone', () => folders().length === 0);
  announce(2);
  await sleep(300);
  assert.deepEqual(folders(), []);
});

test('what was announced and not used goes, and a restarted worker removes the rest', async (t) => {
  const { announce, awaitStandbys } = pool(t, 4, { slowdown: 0.2 });
  const reminders = setInterval(announce, 100, 1);
  await awaitStandbys(4).finally(() => clearInterval(reminders));
  const pids = (await awaitStandbys(2)).map((vmId) => host.vms.pidOf(vmId));
  assert.deepEqual(await host.vms.survey(), { whole: [], dead: [] });
  await until('they have gone', () => !pids.some((pid) => existsSync(`/proc/${pid}`)));
});
