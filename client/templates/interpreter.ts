/** The code interpreter's template: `base`, with the folder interpreter/ and the Python packages that it names. */
import { fileURLToPath } from 'node:url';
import { interpreterPortVariable } from '../../domain/sandbox/interpreter.js';
import { BuildContext } from './archives.js';
import type { BuildPlan, PackedStep } from './plan.js';

/** E2B's SDKs look for this name and this port. */
export const interpreterTemplate = 'code-interpreter-v1';
const port = 49999;

const source = fileURLToPath(new URL('../../../interpreter/', import.meta.url));
const folder = '/opt/coppice-interpreter';

/** A template that is built on this one inherits them, and may have another user. */
export const interpreterCommands = {
  startCmd: `sudo --preserve-env --set-home sh ${folder}/start.sh`,
  readyCmd: `curl --fail --silent --noproxy '*' http://127.0.0.1:${port}/health`,
};

/** Only what is imported gets compiled, which is a small part. */
const install = `pip install -q --no-deps --only-binary :all: --no-compile --no-cache-dir -r ${folder}/requirements.txt`;
const compile = "python3 -c 'import aiohttp.web, bash_kernel.kernel, e2b_charts, ipykernel.kernelapp, pandas'";

export async function planInterpreter(): Promise<BuildPlan> {
  const context = new BuildContext(source, null);
  const copy = async (...patterns: string[]): Promise<PackedStep> => ({
    type: 'COPY',
    args: ['.', `${folder}/`, 'root'],
    archive: (await context.pack(patterns)).archive,
  });
  const steps = [
    await copy('requirements.txt'),
    // As the sandbox's user, whose own `pip install` can then replace a package.
    { type: 'RUN', args: [`${install} && ${compile}`, 'user'] },
    // After the packages, so that a new release of the server finds those in the cache.
    await copy('start.sh', 'server/*.py', 'kernels/*.py', 'kernels/*.js'),
    { type: 'ENV', args: [interpreterPortVariable, String(port)] },
    { type: 'USER', args: ['user'] },
    { type: 'WORKDIR', args: ['/home/user'] },
  ];
  return { from: 'template:base', steps };
}
