import { withDebianKeys } from '../../dist/infra/setup/guest-files.js';
import { makeFolder, run } from '../../dist/infra/setup/steps.js';
import { inCache } from '../support/long-tools.js';

/** Debian 13 as the least that a server boots with, and Debian 12 as its slim image has it. */
const packages = {
  trixie: ['systemd', 'systemd-sysv', 'dbus', 'sudo', 'ca-certificates'],
  bookworm: [],
};

export const debianArchive = (suite) => inCache(`debian-${suite}`, 'root.tar');

export const installDebian = (suite) =>
  makeFolder(inCache(`debian-${suite}`), `Making a fresh Debian ${suite}`, (cwd) => {
    const flags = ['--quiet', '--variant=minbase', ...packages[suite].map((name) => `--include=${name}`)];
    return run([...withDebianKeys, 'mmdebstrap', ...flags, suite, 'root.tar'], { asRoot: true, cwd });
  });
