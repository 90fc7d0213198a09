import { copyFileSync, existsSync, mkdirSync, readdirSync, renameSync, rmSync, writeFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { run, step } from '../../dist/infra/setup/steps.js';
import { pythonEnvironment } from '../support/python-environments.js';

export const verifiersPython = pythonEnvironment('python-verifiers', {
  pip: [['verifiers[e2b]==0.4.0', 'uv==0.14.0']],
});

/** What verifiers' `bash` harness asks uv for, in the guest. */
const harnessNeeds = ['openai', 'mcp==2.0.0', 'httpx', 'httpx2', 'tenacity', 'certifi'];

/** A build context for an image with uv and an index of those, so that the harness needs no network. */
export const guestFiles = () => join(dirname(verifiersPython.find()), '../guest-files');

async function installGuestFiles(python) {
  const folder = `${guestFiles()}.partial`;
  rmSync(folder, { recursive: true, force: true });
  const forGuest = ['--python-version=3.11', '--only-binary=:all:', '--dest', folder];
  await run([python, '-m', 'pip', 'download', '--quiet', ...forGuest, ...harnessNeeds]);
  for (const wheel of readdirSync(folder)) {
    const project = join(folder, 'index', wheel.split('-')[0].toLowerCase().replace(/[_.]/g, '-'));
    mkdirSync(project, { recursive: true });
    renameSync(join(folder, wheel), join(project, wheel));
    writeFileSync(join(project, 'index.html'), `<a href="${wheel}">${wheel}</a>\n`);
  }
  copyFileSync(join(dirname(python), 'uv'), join(folder, 'uv'));
  const lines = ['FROM localhost/coppice/base', 'COPY uv /usr/local/bin/uv', 'COPY index /index'];
  writeFileSync(join(folder, 'Dockerfile'), `${lines.join('\n')}\n`);
  renameSync(folder, guestFiles());
}

export default async function install() {
  await verifiersPython.install();
  const python = verifiersPython.find();
  if (python && !existsSync(guestFiles())) await step("Fetching verifiers' harness", () => installGuestFiles(python));
}
