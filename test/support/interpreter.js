/** The code interpreter's packages: installed on this machine, and as wheels for a guest that has no internet. */
import { execFileSync } from 'node:child_process';
import { hash } from 'node:crypto';
import { once } from 'node:events';
import { createReadStream, existsSync, readdirSync, readFileSync } from 'node:fs';
import { createServer } from 'node:http';
import { basename, join } from 'node:path';
import { readConfig } from '../../dist/domain/process/config.js';
import { makeFolder, run } from '../../dist/infra/setup/steps.js';
import { requireIsolation } from './isolate.js';
import { repository } from './processes.js';
import { findPackagePython, installVenv } from './tools.js';

const requirements = join(repository, 'interpreter/requirements.txt');
const sdk = 'e2b-code-interpreter==2.11.15';
/** Not in the template. */
export const extraPackage = 'humanize==4.12.3';

const inCache = (name, content) =>
  join(readConfig(process.env).cacheDir, `interpreter-${name}-${hash('sha256', content).slice(0, 12)}`);
const serverPrefix = () => inCache('server', readFileSync(requirements));
const sdkPrefix = () => inCache('sdk', sdk);
const wheelsFolder = () => inCache('wheels', readFileSync(requirements, 'utf8') + extraPackage);

const pythonIn = (prefix) => existsSync(prefix) && join(prefix, 'bin/python');
export const findServerPython = () => pythonIn(serverPrefix());
export const findSdkPython = () => pythonIn(sdkPrefix());

export const installServerPython = () => installVenv(serverPrefix(), ['--no-deps', '-r', requirements]);

export async function installSdkAndWheels() {
  await installVenv(sdkPrefix(), [sdk]);
  if (existsSync(wheelsFolder()) || !findPackagePython()) return;
  // For the guest's Debian 12, whatever this machine has. pip does not take a glibc to include those before it.
  const glibcs = Array.from({ length: 20 }, (_, index) => `manylinux_2_${17 + index}`);
  const platforms = ['manylinux2014', ...glibcs].map((platform) => `--platform=${platform}_x86_64`);
  const flags = ['--quiet', '--no-deps', '--only-binary=:all:', '--python-version=3.11', ...platforms];
  await makeFolder(wheelsFolder(), "Downloading the code interpreter's wheels", (folder) =>
    run([findPackagePython(), '-m', 'pip', 'download', ...flags, '-d', folder, '-r', requirements, extraPackage]),
  );
}

/** Starts an index in the test's own namespace. Returns the settings that send a cluster's guests to it. */
export async function serveWheels() {
  requireIsolation();
  const address = '10.50.0.5';
  const folder = wheelsFolder();
  const wheels = readdirSync(folder);
  const server = createServer(({ url }, response) => {
    const name = basename(decodeURIComponent(url));
    if (wheels.includes(name)) return createReadStream(join(folder, name)).pipe(response);
    const ofProject = wheels.filter((wheel) => wheel.split('-')[0].toLowerCase().replace(/[_.]/g, '-') === name);
    response.setHeader('content-type', 'text/html');
    response.end(`<!DOCTYPE html>${ofProject.map((wheel) => `<a href="/${wheel}">${wheel}</a>`).join('')}`);
  });
  execFileSync('ip', ['address', 'add', address, 'dev', 'lo']);
  await once(server.listen(8080, address).unref(), 'listening');
  return { COPPICE_NETWORK_ALLOW: `${address}:8080`, COPPICE_GUEST_PIP_INDEX: `http://${address}:8080/simple` };
}
