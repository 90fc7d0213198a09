/** Small images of Debian's packages, which stand in for those of Docker Hub. No test reaches a registry. */
import { createReadStream, readFileSync } from 'node:fs';
import { rm } from 'node:fs/promises';
import { join } from 'node:path';
import { sha256 } from '../../dist/domain/keys.js';
import { readConfig } from '../../dist/domain/process/config.js';
import { defaultPath } from '../../dist/host/guest/conventions.js';
import { writeLayout } from '../../dist/host/templates/image-layout.js';
import { withDebianKeys } from '../../dist/infra/setup/guest-files.js';
import { makeFolder, run } from '../../dist/infra/setup/steps.js';
import { repository } from './processes.js';

const entrypoint = join(repository, 'test/support/stand-in-postgres.sh');
const leftOut = [
  ...['doc', 'man', 'locale', 'i18n', 'info', 'perl'].map((name) => `usr/share/${name}`),
  ...['gconv', 'perl', 'libperl*', 'libLLVM*', 'libz3*'].map((name) => `usr/lib/x86_64-linux-gnu/${name}`),
  'usr/lib/postgresql/*/lib/bitcode usr/lib/locale/locale-archive var/lib/postgresql/* var/cache/*',
].join(' ');

const recipes = {
  python: {
    packages: 'python3,python-is-python3,python3-pip,python3-pg8000,curl',
    hook: 'rm usr/lib/python3*/EXTERNALLY-MANAGED',
    config: { Env: [`PATH=${defaultPath}`], Cmd: ['python3'] },
  },
  postgres: {
    packages: 'postgresql',
    hook: `install -m 755 '${entrypoint}' usr/local/bin/docker-entrypoint.sh`,
    config: {
      Env: [`PATH=/usr/lib/postgresql/15/bin:${defaultPath}`, 'PGDATA=/var/lib/postgresql/data'],
      Entrypoint: ['docker-entrypoint.sh'],
      Cmd: ['postgres', '-c', 'jit=off'],
      Volumes: { '/var/lib/postgresql/data': {} },
    },
  },
  toolchain: { packages: 'python3,python3-dev,python3-pip,build-essential,git,curl', hook: 'true', config: {} },
  systemd: { packages: 'systemd,systemd-sysv', hook: 'true', config: {} },
};

function folderOf(name) {
  const { packages, config } = recipes[name];
  const version = sha256(JSON.stringify([packages, config, leftOut]) + readFileSync(entrypoint)).slice(0, 12);
  return join(readConfig(process.env).cacheDir, `stand-in-${name}-${version}`);
}

export async function installStandInImages(...names) {
  for (const name of names) {
    const { packages, hook, config } = recipes[name];
    await makeFolder(folderOf(name), `Making a stand-in for the image ${name}`, async (folder) => {
      const trim = `--customize-hook=cd "$1" && rm -rf ${leftOut} && ${hook}`;
      const flags = ['--quiet', '--variant=essential', `--include=${packages}`, trim];
      await run([...withDebianKeys, 'mmdebstrap', ...flags, 'bookworm', 'root.tar'], { asRoot: true, cwd: folder });
      await writeLayout({ folder, signal: new AbortController().signal }, config, async (sink) => {
        for await (const data of createReadStream(join(folder, 'root.tar'))) await sink(data);
      });
      await rm(join(folder, 'root.tar'));
    });
  }
}

export const standInLayout = (name) => `${folderOf(name)}/layout`;

/** For COPPICE_IMAGE_MAP. */
export const standInRules = (...names) => names.map((name) => `${name}=oci:${standInLayout(name)}`).join();
