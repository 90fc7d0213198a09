/** One Python environment for verl, Tinker, OpenEnv and Inspect. */
import { join } from 'node:path';
import { run } from '../../../dist/infra/setup/steps.js';
import { repository } from '../../support/processes.js';
import { pythonEnvironment } from '../../support/python-environments.js';

const frameworks = ['verl==0.9.1', 'tinker==0.43.0', 'openenv==0.10.0', 'inspect_ai==0.3.298'];
const ofTheCookbook = ['blobfile', 'chz', 'cloudpickle', 'pyrage', 'termcolor'];

export const frameworksPython = pythonEnvironment('python-frameworks', {
  conda: ['pytorch-cpu'],
  pip: [
    [...frameworks, ...ofTheCookbook, 'TransferQueue==0.1.10', 'e2b==2.68.0', 'pytest'],
    // It asks for a release of tml-renderers that cannot be had, and that only Tinker's own models need.
    ['--no-deps', 'tinker_cookbook==0.8.1'],
  ],
});

/** Inspect finds its plug-ins in the metadata of installed packages. */
export async function installWithEntryPoint() {
  await frameworksPython.install();
  const python = frameworksPython.find();
  if (python) await run([python, '-m', 'pip', 'install', '--quiet', '--no-deps', join(repository, 'python')]);
}
