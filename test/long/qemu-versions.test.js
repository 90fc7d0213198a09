import assert from 'node:assert/strict';
import { chmodSync, copyFileSync, mkdirSync, rmSync, statSync, truncateSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { after, before, describe, test } from 'node:test';
import { findOnPath } from '../../dist/host/find-on-path.js';
import { QemuDriver, qemuProgram } from '../../dist/host/vmm/qemu.js';
import { BareHost, run } from '../support/bare-host.js';
import { hasNewerQemu, useNewerQemu, withoutNewerQemu } from '../support/newer-qemu.js';
import { repository, runToEnd, scratchFolder } from '../support/processes.js';
import { timeScale } from '../support/wait.js';

const size = { cpuCount: 1, memoryMb: 256 };
const onQemu = { COPPICE_VMM: 'qemu' };

/** A VMM's user can read the folder. */
async function startHost(t) {
  const host = await BareHost.start(onQemu);
  const folder = scratchFolder();
  chmodSync(folder, 0o755);
  t.after(() => host.destroy().finally(() => rmSync(folder, { recursive: true })));
  return { host, folder };
}

const withoutQemu = !findOnPath(qemuProgram) && 'SKIPPED: QEMU is not installed';

test('a snapshot of a QEMU that was named no firmware is restored', { skip: withoutQemu }, async (t) => {
  const { host, folder } = await startHost(t);
  const wrapper = join(folder, 'bin/qemu');
  mkdirSync(join(folder, 'bin'));
  const dropFirmware = 'for word; do shift; case $word in -bios | qboot.rom) ;; *) set -- "$@" "$word" ;; esac; done';
  writeFileSync(wrapper, `#!/usr/bin/sh\n${dropFirmware}\nexec ${findOnPath(qemuProgram)} "$@"\n`, { mode: 0o755 });
  const { driver } = host.vms;
  host.vms.driver = new QemuDriver(driver.platform, wrapper, 30_000 * timeScale);
  const old = await host.restore(await host.boot(size));
  const digest = await run(old, 'head -c 1M /dev/urandom | tee /dev/shm/a /root/a | md5sum');
  const snapshot = await host.capture(old);

  host.vms.driver = driver;
  const grandchild = await host.restore(await host.capture(await host.restore(snapshot)));
  assert.equal(await run(grandchild, 'md5sum < /dev/shm/a; md5sum < /root/a'), `${digest}\n${digest}`);
});

describe('QEMU 10', { skip: !hasNewerQemu() && withoutNewerQemu }, () => {
  let undo;
  before(() => void (undo = useNewerQemu()));
  after(() => undo?.());

  test("boots an initramfs that would overwrite the default firmware's tables", async (t) => {
    const { host, folder } = await startHost(t);
    assert.match(host.vms.driver.platform.vmmVersion, /^10\./);
    const initramfs = join(folder, 'initramfs');
    copyFileSync(host.vms.bootFiles.initramfs, initramfs);
    truncateSync(initramfs, 4096 * Math.ceil(statSync(initramfs).size / 4096) + 3584);
    host.vms.bootFiles = { ...host.vms.bootFiles, initramfs };
    assert.equal(await run(await host.restore(await host.boot(size)), 'echo booted'), 'booted');
  });

  test('passes the driver suite', async (t) => {
    const suites = ['test/vm/driver.test.js', 'test/vm/standbys.test.js', 'test/vm/vmm-process.test.js'];
    const command = [process.execPath, '--test', '--test-reporter=spec', '--test-concurrency=1', ...suites];
    const { status, stdout, stderr } = await runToEnd(command, onQemu, { cwd: repository });
    assert.equal(status, 0, stdout + stderr);
    assert.match(stdout, /qemu 10\./);
    t.diagnostic(`\n${stdout}`);
  });
});
