/** QEMU 10 from Debian 12's backports. It is only unpacked, so the machine keeps its own. */
import { execFileSync } from 'node:child_process';
import { existsSync, mkdirSync, readdirSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { readConfig } from '../../dist/domain/process/config.js';
import { makeFolder, run } from '../../dist/infra/setup/steps.js';
import { requireIsolation } from './isolate.js';
import { scratchFolder } from './processes.js';

const home = () => join(readConfig(process.env).cacheDir, 'qemu-backports');
export const hasNewerQemu = () => existsSync(join(home(), 'usr/bin/qemu-system-x86_64'));
export const withoutNewerQemu = 'SKIPPED: QEMU 10 comes from bookworm-backports, and needs Debian 12.';

async function unpack(folder) {
  const targets = ['apt-get', 'indextargets', '--no-release-info', '--format', '$(REPO_URI)', 'Release: bookworm'];
  const [mirror] = String(await run(targets)).split('\n');
  const apt = join(folder, 'apt');
  for (const path of ['lists/partial', 'archives/partial']) mkdirSync(join(apt, path), { recursive: true });
  const source = (suite) => `deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] ${mirror} ${suite} main\n`;
  writeFileSync(join(apt, 'sources.list'), source('bookworm') + source('bookworm-backports'));
  const aptGet = [
    ...[
      'apt-get',
      '-qq',
      '-o',
      'Debug::NoLocking=1',
      '-o',
      `Dir::Cache=${apt}`,
      '-o',
      `Dir::State::Lists=${apt}/lists`,
    ],
    ...['-o', `Dir::Etc::SourceList=${apt}/sources.list`, '-o', 'Dir::Etc::SourceParts=-'],
  ];
  await run([...aptGet, 'update']);
  const wanted = ['--target-release', 'bookworm-backports', 'qemu-system-x86'];
  await run([...aptGet, 'install', '--download-only', '--reinstall', '--no-install-recommends', ...wanted]);
  for (const name of readdirSync(join(apt, 'archives')).filter((each) => each.endsWith('.deb'))) {
    await run(['dpkg-deb', '--extract', join(apt, 'archives', name), folder]);
  }
  rmSync(apt, { recursive: true });
}

export async function installNewerQemu() {
  if (!/^VERSION_CODENAME=bookworm$/m.test(readFileSync('/etc/os-release', 'utf8'))) {
    return console.error(`\n!!! ${withoutNewerQemu}\n`);
  }
  await makeFolder(home(), 'Unpacking QEMU 10', unpack);
}

/** Lays it over /usr in this test's own mounts, as if it were installed. Returns what undoes that. */
export function useNewerQemu() {
  requireIsolation();
  // The upgrade removes Debian 12's link from the default firmware to qboot. Device 0:0 hides a file of a lower layer.
  const removals = scratchFolder();
  execFileSync('sh', ['-ec', 'chmod 755 .; mkdir -pm 755 share share/qemu; mknod share/qemu/bios-microvm.bin c 0 0'], {
    cwd: removals,
  });
  execFileSync('mount', ['-t', 'overlay', '-o', `ro,lowerdir=${removals}:${home()}/usr:/usr`, 'qemu', '/usr']);
  return () => {
    execFileSync('umount', ['--lazy', '/usr']);
    rmSync(removals, { recursive: true });
  };
}
