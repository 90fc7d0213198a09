/** Real guests on a host whose disk fills. */
import assert from 'node:assert/strict';
import { existsSync, truncateSync } from 'node:fs';
import { join } from 'node:path';
import { after, afterEach, before, test } from 'node:test';
import { sh } from '../support/client.js';
import { freePorts, Local } from '../support/local.js';
import { scratchFolder } from '../support/processes.js';
import { SmallDisk } from '../support/small-disk.js';
import { sleep, timeScale, until } from '../support/wait.js';

const waitSeconds = 20 * timeScale;
let local;
let disk;
let monitorPort;

before(async () => {
  const dataDir = scratchFolder();
  disk = new SmallDisk(join(dataDir, 'hosts'), 1000);
  monitorPort = await freePorts(3);
  const settings = {
    COPPICE_BASE_MEMORY_MB: '192',
    COPPICE_DISK_WAIT_SECONDS: String(waitSeconds),
    COPPICE_MONITOR_PORT: String(monitorPort),
  };
  local = await Local.start(settings, dataDir);
});
afterEach(async () => {
  disk.makeRoom();
  await local.killAll();
});
after(() => local?.destroy(() => disk.unmount()));

async function metric(name) {
  const text = await (await fetch(`http://127.0.0.1:${monitorPort + 2}/metrics`)).text();
  return Number(new RegExp(`^coppice_${name}\\S* (\\S+)$`, 'm').exec(text)?.[1]);
}

/** Returns once the guest is waiting for its write. */
async function startHeldWrite(sandbox) {
  await sh(sandbox, 'sync');
  disk.fill();
  const writing = sh(sandbox, 'seq 500000 > late; sync late; echo synced');
  writing.catch(() => {});
  await until('its write is held', async () => (await local.record(sandbox)).health === 'host disk full');
  return { writing };
}

const fromDisk = (sandbox, command) => sh(sandbox, `sudo sh -c 'sync; echo 3 > /proc/sys/vm/drop_caches'; ${command}`);

test('a guest that writes and syncs while the disk is full for a moment notices nothing', async () => {
  const sandbox = await local.create();
  const kernel = await sandbox.commands.run('dmesg --follow', { background: true, user: 'root', timeoutMs: 0 });
  await until("the kernel's log is followed", () => kernel.stdout);
  await sh(sandbox, 'sync');
  disk.fill();
  const writing = sh(sandbox, 'seq 500000 > late; sync late; echo synced').catch((error) => error.stderr);
  await sleep(3000 * timeScale);
  disk.makeRoom();
  const said = await writing;
  assert.deepEqual(kernel.stdout.match(/^.*(error, dev|EXT4-fs error|abort|shut down).*$/gim), null);
  assert.equal(said, 'synced');
  assert.equal(await fromDisk(sandbox, 'seq 500000 | cmp - late && echo same'), 'same');
  const { health, recoveries } = await local.record(sandbox);
  assert.deepEqual([health, recoveries], ['ok', []]);
});

test('a held write shows, refuses a pause or a fork, and leaves the neighbours alone', async () => {
  const sandbox = await local.create();
  const neighbour = await local.create();
  const { writing } = await startHeldWrite(sandbox);
  assert.ok((await metric('vms_waiting_for_disk')) >= 1);
  await until('it is logged', () => /holding the writes/.test(local.logs()));
  for (const action of ['pause', 'fork']) {
    const { status, body } = await local.request('POST', `/sandboxes/${sandbox.sandboxId}/${action}`, {});
    assert.deepEqual([status, /disk is full/.test(body.message)], [507, true], body.message);
  }
  assert.match(await neighbour.files.read('/usr/share/common-licenses/GPL-2'), /GENERAL PUBLIC LICENSE/);
  disk.makeRoom();
  assert.equal(await writing, 'synced');
  const [child] = await local.fork(sandbox);
  assert.equal(await fromDisk(child, 'seq 500000 | cmp - late && echo same'), 'same');
  assert.deepEqual([(await local.record(sandbox)).recoveries, await metric('vms_waiting_for_disk')], [[], 0]);
});

test('a sandbox with a held write can be killed', async () => {
  const sandbox = await local.create();
  await startHeldWrite(sandbox);
  const [{ pid }] = local.vms();
  assert.ok(await sandbox.kill());
  await until('its VMM has gone', () => local.vms().length === 0);
  await until('every thread of it has', () => !existsSync(`/proc/${pid}`));
  assert.equal(await metric('disk_faults_total'), 0);
});

test('a sandbox whose write is held past the limit goes back to its checkpoint, with the cause', async () => {
  const sandbox = await local.create();
  await sh(sandbox, 'echo before > mark');
  await local.checkpoint(sandbox);
  await startHeldWrite(sandbox);
  await until('its VM is given up', async () => (await metric('disk_faults_total')) > 0);
  disk.makeRoom();
  await until('it is recovered', async () => (await local.record(sandbox)).recoveries.length > 0);
  assert.match((await local.record(sandbox)).recoveries[0].reason, /disk stayed full/);
  assert.equal(await fromDisk(sandbox, 'echo after >> mark; sync mark; xargs < mark'), 'before after');
});

test("a sandbox that meets an error of the host's disk goes back to its checkpoint", async () => {
  const sandbox = await local.create();
  await local.checkpoint(sandbox);
  await sh(sandbox, 'seq 500000 > late; sync');
  const { vmId } = local.vms().find(({ sandboxId, pid }) => pid && sandboxId === sandbox.sandboxId);
  truncateSync(join(local.paths.layers, `disk-${vmId}`));
  sh(sandbox, 'dd if=late of=/dev/null iflag=direct bs=1M').catch(() => {});
  await until('it is recovered', async () => (await local.record(sandbox)).recoveries.length > 0);
  assert.match((await local.record(sandbox)).recoveries[0].reason, /Input\/output error/);
  assert.equal(await sh(sandbox, 'test -e late || echo gone'), 'gone');
});
