/** The suite that every VMM driver must pass. It runs on whichever one this machine uses. */
import assert from 'node:assert/strict';
import {
  closeSync,
  existsSync,
  openSync,
  readdirSync,
  readlinkSync,
  rmSync,
  symlinkSync,
  readFileSync,
  readSync,
} from 'node:fs';
import { after, before, test } from 'node:test';
import { describePlatform } from '../../dist/domain/fleet/machine.js';
import { Guest } from '../../dist/host/guest/guest.js';
import { limitsOf } from '../../dist/host/vmm/cgroups.js';
import { jailOf } from '../../dist/host/vmm/jail.js';
import { pidOfVm } from '../../dist/storage/vm-process.js';
import { BareHost, run, start } from '../support/bare-host.js';
import { sleep, timeScale, until } from '../support/wait.js';

const mb = 2 ** 20;
let host;
let template;

before(async () => {
  host = await BareHost.start();
  template = await host.boot({ cpuCount: 1, memoryMb: 256 });
});
after(() => host?.destroy());

function readAt(path, position, bytes) {
  const file = openSync(path);
  const data = Buffer.alloc(bytes);
  for (let done = 0; done < bytes;) done += readSync(file, data, done, bytes - done, position + done);
  closeSync(file);
  return data;
}

/** What the stopped VMM itself sees in a range of guest memory. */
function dump({ pid, spans }, fromMb, toMb) {
  const pieces = spans.flatMap(({ address, page, pages }) => {
    const from = Math.max(page * 4096, fromMb * mb);
    const to = Math.min((page + pages) * 4096, toMb * mb);
    return to > from ? [readAt(`/proc/${pid}/mem`, address + from - page * 4096, to - from)] : [];
  });
  return Buffer.concat(pieces);
}

async function assertCaptureEqualsDump(vm, rangesMb, how = 'capture') {
  let dumps;
  const snapshot = await host[how](vm, ({ memory }) => {
    assert.ok(memory.spans, 'the driver fell back to copying memory first');
    dumps = rangesMb.map(([from, to]) => dump(memory, from, to));
  });
  const { memoryFile } = await host.storage.call('attach', 'reader', snapshot.snapshotId);
  for (const [index, [from, to]] of rangesMb.entries()) {
    assert.ok(readAt(memoryFile, from * mb, (to - from) * mb).equals(dumps[index]), `MiB ${from} to ${to} differ`);
  }
  await host.storage.call('detach', 'reader');
  return { snapshot, dumps };
}

test('a guest has its final devices: disk, link, NIC and balloon', async (t) => {
  t.diagnostic(describePlatform(template.machine.platform));
  const vm = await host.restore(template);
  const drivers = await run(
    vm,
    'for d in /sys/bus/virtio/devices/*; do basename "$(readlink "$d/driver")"; done | sort',
  );
  assert.match(
    drivers.replaceAll('\n', ' '),
    /^virtio_balloon virtio_blk (virtio_console virtio_net|virtio_net vmw_vsock_virtio_transport)$/,
  );
  await host.remove(vm);
});

test('a VMM has a user, a root, a network, a filter and limits of its own', async () => {
  const vms = [await host.restore(template), await host.restore(template)];
  const [first, second] = vms.map(({ handle }) => `/proc/${pidOfVm(handle.folder)}`);
  const field = (proc, name) => new RegExp(`^${name}:\\s+(\\S+)`, 'm').exec(readFileSync(`${proc}/status`, 'utf8'))[1];
  assert.equal(new Set(['0', field(first, 'Uid'), field(second, 'Uid')]).size, 3);
  assert.deepEqual(
    ['CapEff', 'CapPrm', 'NoNewPrivs', 'Seccomp'].map((name) => Number(field(first, name))),
    [0, 0, 1, 2],
    'a Firecracker with no seccomp filter fails here',
  );
  assert.equal(new Set([first, second, '/proc/self'].map((proc) => readlinkSync(`${proc}/ns/net`))).size, 3);

  const mounts = [...readFileSync(`${first}/mounts`, 'utf8').matchAll(/^\S+ (\S+) \S+ (r[ow])/gm)];
  const writable = mounts.filter(([, , mode]) => mode === 'rw').map(([, path]) => path);
  assert.deepEqual(writable.filter((path) => path !== '/dump').sort(), ['/', '/disk']);
  assert.deepEqual(
    readdirSync(`${first}/root`).filter((name) => /^(proc|sys|home|root|var|tmp)$/.test(name)),
    [],
  );
  assert.throws(() => openSync(`${first}/root/memory`, 'r+'), { code: 'EROFS' });

  const groups = readFileSync('/proc/self/mounts', 'utf8').match(/(?<=^\S+ )\S+(?= cgroup2? )/gm);
  const own = readFileSync(`${first}/cgroup`, 'utf8').match(new RegExp(`/.*${vms[0].vmId}$`, 'gm'));
  const setting = (...names) =>
    groups
      .flatMap((root) => own.flatMap((path) => names.map((name) => `${root}${path}/${name}`)))
      .filter(existsSync)
      .map((path) => parseInt(readFileSync(path, 'utf8')))[0];
  assert.deepEqual(
    {
      quotaUs: setting('cpu.max', 'cpu.cfs_quota_us'),
      memoryBytes: setting('memory.max', 'memory.limit_in_bytes'),
      threads: setting('pids.max'),
    },
    limitsOf(template.machine, host.vms.driver.platform),
  );

  // As a VMM that had been taken over might.
  const [link, strangers] = vms.map(({ handle }) => `${jailOf(handle.folder)}/link`);
  rmSync(link);
  symlinkSync(strangers, link);
  await assert.rejects(host.vms.driver.connectToAgent(vms[0].handle, AbortSignal.timeout(9000)), /not a socket/);
  await host.remove(...vms);
  assert.equal(setting('pids.max'), undefined);
});

test('two generations of children have the memory and disk of their parents, and write apart', async () => {
  const parent = await host.restore(template);
  const [digest] = (await run(parent, 'head -c 8M /dev/urandom | tee /dev/shm/a /root/a | md5sum')).split(' ');
  const first = await host.capture(parent);
  const siblings = [await host.restore(first), await host.restore(first)];
  for (const [index, vm] of siblings.entries()) {
    await run(vm, `echo ${index} > /root/same; echo ${index} > /dev/shm/same; sync`);
  }
  const grandchild = await host.restore(await host.capture(siblings[0]));
  const look = 'echo 3 > /proc/sys/vm/drop_caches; md5sum < /dev/shm/a; md5sum < /root/a; cat /root/same /dev/shm/same';
  assert.equal(await run(grandchild, look), `${digest}  -\n${digest}  -\n0\n0`);
  assert.equal(await run(siblings[1], look), `${digest}  -\n${digest}  -\n1\n1`);
  await host.remove(grandchild, siblings[1]);
});

test('under I/O load the layered image equals a full dump, pages rewritten to zero included', async () => {
  let vm = await host.restore(template);
  await run(vm, 'head -c 8M /dev/urandom > /dev/shm/a');
  await start(vm, 'while :; do head -c 256K /dev/urandom > /root/load; sync; done', () => {});
  for (const change of ['true', 'dd if=/dev/zero of=/dev/shm/a bs=1M count=4 conv=notrunc', 'rm /dev/shm/a']) {
    await run(vm, change);
    await assertCaptureEqualsDump(vm, [[0, 256]], 'checkpoint');
    await run(vm, 'head -c 1M /dev/urandom > /dev/shm/b');
    await assertCaptureEqualsDump(vm, [[0, 256]], 'checkpoint');
    vm = await host.restore((await assertCaptureEqualsDump(vm, [[0, 256]])).snapshot, vm.guest);
  }
  assert.equal(await run(vm, 'dmesg | grep -ciE "I/O error|oops|bug:" || true'), '0');
  await host.remove(vm);
});

test('the same holds above the memory hole, in a guest of over 4 GiB', async () => {
  const vm = await host.restore(await host.boot({ cpuCount: 1, memoryMb: 4160 }));
  await run(vm, 'yes above-the-hole | head -c 16M > /dev/shm/a');
  const ranges = [
    [0, 32],
    [3056, 3200],
    [4000, 4160],
  ];
  await assertCaptureEqualsDump(vm, ranges, 'checkpoint');
  const { snapshot, dumps } = await assertCaptureEqualsDump(vm, ranges);
  assert.ok(
    dumps.slice(1).some((data) => data.includes('above-the-hole\n'.repeat(100))),
    'no data lay in the ranges',
  );
  const child = await host.restore(snapshot);
  assert.equal(await run(child, 'yes above-the-hole | head -c 16M | cmp - /dev/shm/a && echo same'), 'same');
  await host.remove(child);
});

test('memory that a guest frees returns to the host, and harms neither a sibling nor a later fork', async () => {
  const parent = await host.restore(template);
  const digests = await run(
    parent,
    'cd /dev/shm; head -c 2M /dev/urandom > kept; yes x | head -c 24M > shared; md5sum *',
  );
  const snapshot = await host.capture(parent);
  const freer = await host.restore(snapshot);
  const sibling = await host.restore(snapshot);
  const privateMb = () =>
    Number(/RssAnon:\s+(\d+)/.exec(readFileSync(`/proc/${pidOfVm(freer.handle.folder)}/status`, 'utf8'))[1]) / 1024;
  await run(freer, 'yes y | head -c 64M > /dev/shm/own');
  const before = privateMb();
  await host.checkpoint(freer);
  await run(freer, 'rm /dev/shm/own /dev/shm/shared');
  await until('the host has 32 MiB back', () => privateMb() < before - 32);
  assert.equal(await run(sibling, 'cd /dev/shm; md5sum *'), digests);
  await assertCaptureEqualsDump(freer, [[0, 256]], 'checkpoint');
  const child = await host.restore(await host.capture(freer));
  assert.equal(await run(child, 'cd /dev/shm; md5sum *'), digests.split('\n')[0]);
  await host.remove(child, sibling);
});

test('captures during heavy output lose none of it, and every child takes new commands', async () => {
  let vm = await host.restore(template);
  const chunks = [];
  const command = await start(
    vm,
    'n=0; while [ ! -e /run/stop ]; do seq $((n+1)) $((n+20000)); n=$((n+20000)); done',
    ({ data }) => void chunks.push(data),
  );
  for (const how of ['capture', 'checkpoint', 'checkpoint', 'capture', 'checkpoint']) {
    const heard = chunks.length;
    await until('output flows', () => chunks.length > heard + 1);
    const snapshot = await host[how](vm);
    if (how === 'capture') vm = await host.restore(snapshot, vm.guest);
    const child = await host.restore(snapshot);
    assert.equal(await run(child, 'echo alive'), 'alive');
    await host.remove(child);
  }
  await run(vm, 'touch /run/stop');
  assert.deepEqual(await command.exit, { code: 0 });
  const lines = Buffer.concat(chunks).toString().trimEnd().split('\n');
  assert.equal(lines.length % 20000, 0);
  assert.equal(
    lines.findIndex((line, index) => line !== String(index + 1)),
    -1,
  );
  await host.remove(vm);
});

test('16 children draw different random bytes, and have the time of the host', async () => {
  const drawn = new Set();
  for (let index = 0; index < 16; index++) {
    const restoredAt = Date.now();
    const vm = await host.restore(template);
    for await (const data of vm.guest.files.read('/proc/sys/kernel/random/uuid')) drawn.add(data.toString());
    if (index === 15) {
      const guestTime = Number(await run(vm, 'date +%s%3N'));
      assert.ok(guestTime > restoredAt && guestTime < Date.now() + 1000, `off by ${guestTime - Date.now()} ms`);
    }
    await host.remove(vm);
  }
  assert.equal(drawn.size, 16);
});

test("with its source's working set read ahead, a child asks for fewer pages", async (t) => {
  const { workingSets } = host.vms;
  const countReads = async () => (await host.storage.call('usage')).reads.hit;
  async function readsOfChild(hint) {
    const source = await host.restore(template);
    await run(source, 'true');
    const snapshot = await host.capture(source, ({ memory }) => workingSets.note('source', memory));
    const { memoryFile } = await host.storage.call('attach', 'reader', snapshot.snapshotId);
    await workingSets.prefetch(hint, memoryFile);
    let before;
    await until('the reads have ended', async () => {
      before = await countReads();
      await sleep(300 * timeScale);
      return before === (await countReads());
    });
    const child = await host.restore(snapshot);
    await run(child, 'true');
    const reads = (await countReads()) - before;
    await host.remove(child);
    await host.storage.call('detach', 'reader');
    return reads;
  }
  const cold = await readsOfChild('unknown');
  const warm = await readsOfChild('source');
  t.diagnostic(`${warm} reads against ${cold}`);
  // QEMU needs a thirtieth of the reads, and Firecracker about half.
  assert.ok(warm < 0.8 * cold);
});

test('a VM that was frozen twice and thawed runs on', async () => {
  const vm = await host.restore(template);
  vm.guest.detach();
  await host.vms.driver.freeze(vm.handle);
  await host.vms.driver.freeze(vm.handle);
  const waiting = run(vm, 'echo thawed');
  await sleep(100);
  await host.vms.driver.thaw(vm.handle);
  host.connect(vm);
  assert.equal(await waiting, 'thawed');
  await host.remove(vm);
});

test('a new session finds the commands of the last one', async () => {
  const vm = await host.restore(template);
  const { pid } = await start(vm, 'read -r word; echo "got $word"; exit 7', () => {});
  vm.guest.close(new Error('The worker died'));
  const adopted = { ...vm, guest: new Guest('adopted') };
  host.connect(adopted);
  await adopted.guest.ready;
  const [command] = adopted.guest.commands.running();
  let output = '';
  command.listen(({ data }) => void (output += data));
  await command.write(Buffer.from('this\n'));
  assert.deepEqual([command.pid, await command.exit, output], [pid, { code: 7 }, 'got this\n']);
  await host.remove(adopted);
});

test('the last words of a VMM whose guest filled its console and panicked are short, and blame the guest', async () => {
  const vm = await host.restore(template);
  await run(vm, 'head -c 8K /dev/zero | tr "\\0" x > /dev/ttyS0');
  await start(vm, 'sleep 0.2; echo c > /proc/sysrq-trigger', () => {});
  await until('the VMM has exited', () => !host.vms.isAlive(vm.vmId));
  assert.match(await host.vms.lastWords(vm.vmId), /^[^]{0,1500}The guest shut down, rebooted or panicked\.$/);
  await host.remove(vm);
});

test('a host restores what an older kernel took, and refuses what a newer one or another stepping did', async (t) => {
  const { driver } = host.vms;
  const real = driver.platform;
  t.after(() => (driver.platform = real));
  const become = (change) => (driver.platform = { ...real, stepping: '7', ...change });
  const source = await host.restore(template);
  become({ hostKernel: '6.8' });
  const snapshot = await host.capture(source);
  for (const change of [{ hostKernel: '6.1' }, { hostKernel: '6.8', stepping: '4' }]) {
    become(change);
    await assert.rejects(host.restore(snapshot), { type: 'HostFull', message: /taken on .*stepping 7, Linux 6\.8/ });
  }
  become({ hostKernel: '6.12' });
  const vm = await host.restore(snapshot);
  assert.equal(await run(vm, 'echo upgraded'), 'upgraded');
  await host.remove(vm);
});

test('a restore that fails leaves nothing behind', async () => {
  const before = await host.storage.call('status');
  const { restore } = host.vms.driver;
  host.vms.driver.restore = (vm, files) =>
    restore.call(host.vms.driver, vm, { ...files, deviceState: 'AAAAAAAAAAAAAAAA' });
  await assert.rejects(host.restore(template), { type: 'VmFailed' });
  delete host.vms.driver.restore;
  assert.deepEqual((await host.storage.call('status')).vmIds, before.vmIds);
  await until('no VMM is left', () => host.vms.pids().length === 0);
});
