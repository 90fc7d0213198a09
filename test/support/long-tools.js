/** What only `npm run test:long` needs. It is fetched here, since the tests themselves have no network. */
import { cpSync, existsSync, mkdirSync, readdirSync, rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { readConfig } from '../../dist/domain/process/config.js';
import { findOnPath } from '../../dist/host/find-on-path.js';
import { buildKitImage } from '../../dist/infra/setup/buildkit-image.js';
import { installFromCondaForge } from '../../dist/infra/setup/programs.js';
import { run, step } from '../../dist/infra/setup/steps.js';
import { ensurePackages, program } from '../../dist/infra/setup/system-packages.js';
import { installNewerQemu } from './newer-qemu.js';
import { repository } from './processes.js';
import { installClients } from './tools.js';

export const inCache = (...names) => join(readConfig(process.env).cacheDir, ...names);
const found = (prefix, marker, path) => existsSync(inCache(prefix, marker)) && inCache(prefix, path);

export const findHarbor = () => found('harbor', 'has-harbor', 'bin/python');
export const findKubectl = () => found('kubectl', 'installed', 'bin/kubectl') || findOnPath('kubectl');
export const findNode24 = () => found('node-24', 'installed', 'bin/node');
export const withoutHarbor = 'SKIPPED: Harbor needs Python 3.12, which comes from conda-forge. Install micromamba.';

export async function installLongTools() {
  await installClients();
  await installNewerQemu();
  await buildKitImage(readConfig(process.env)).ensure();
  await ensurePackages([program('docker-compose'), program('systemd-analyze', 'systemd'), program('git')]);
  if (!findOnPath('micromamba')) return console.error(`\n!!! ${withoutHarbor} So do kubectl and Node 24.\n`);
  await installFromCondaForge(inCache('kubectl'), 'kubernetes-client');
  await installFromCondaForge(inCache('node-24'), 'nodejs=24');
  await installFromCondaForge(inCache('harbor'), 'python=3.12');
  if (findHarbor()) return;
  await step('Installing Harbor', () =>
    run([inCache('harbor/bin/python'), '-m', 'pip', 'install', '--quiet', 'harbor[e2b]==0.26.0', 'temporalio']),
  );
  writeFileSync(inCache('harbor/has-harbor'), '');
}

/** As a clone would have it, but with what has not been committed yet. */
export async function copyCheckout(target) {
  const names = await run(['git', 'ls-files', '-z', '--cached', '--others', '--exclude-standard'], { cwd: repository });
  for (const name of String(names).split('\0')) {
    if (name && existsSync(join(repository, name))) cpSync(join(repository, name), join(target, name));
  }
}

export const installedFrom = (source) => inCache('installed-package', source);

/** Installs this checkout's package in two empty projects: from its tarball, and from a git URL. */
export const installPackage = () =>
  step('Installing the package from its tarball and from git', async () => {
    const home = installedFrom('.');
    rmSync(home, { recursive: true, force: true });
    const copy = join(home, 'repository');
    await copyCheckout(copy);
    await run(
      ['sh', '-c', 'git init -q && git add -A && git -c user.name=test -c user.email=test@localhost commit -qm copy'],
      { cwd: copy },
    );
    await run(['npm', 'pack', '--pack-destination', home], { cwd: repository });
    const tarball = join(
      home,
      readdirSync(home).find((name) => name.endsWith('.tgz')),
    );
    for (const [source, spec] of [
      ['tarball', tarball],
      ['git', `git+file://${copy}`],
    ]) {
      mkdirSync(installedFrom(source));
      writeFileSync(join(installedFrom(source), 'package.json'), '{"type": "module"}');
      await run(['npm', 'install', '--no-audit', '--no-fund', spec], { cwd: installedFrom(source) });
    }
  });
