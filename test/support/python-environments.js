/** Python environments in the cache, for frameworks that cannot share one. */
import { existsSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { readConfig } from '../../dist/domain/process/config.js';
import { findOnPath } from '../../dist/host/find-on-path.js';
import { installFromCondaForge } from '../../dist/infra/setup/programs.js';
import { run, step, takeLock } from '../../dist/infra/setup/steps.js';

/** `conda` lists packages of conda-forge's, and each entry of `pip` the arguments of one `pip install`. */
export function pythonEnvironment(name, { conda = [], pip }) {
  const prefix = () => join(readConfig(process.env).cacheDir, name);
  const python = () => join(prefix(), 'bin/python');
  const marker = () => join(prefix(), 'pip-installed');
  const isInstalled = () => existsSync(marker()) && readFileSync(marker(), 'utf8') === JSON.stringify(pip);
  const missing = `SKIPPED: the Python environment ${name} comes from conda-forge. Install micromamba.`;

  async function install() {
    if (!findOnPath('micromamba')) return console.error(`\n!!! ${missing}\n`);
    const lock = await takeLock(`python-${name}`);
    try {
      if (isInstalled()) return;
      await installFromCondaForge(prefix(), 'python=3.12', 'pip', ...conda);
      await step(`Installing the Python packages of ${name}`, async () => {
        for (const args of pip) await run([python(), '-m', 'pip', 'install', '--quiet', ...args]);
      });
      writeFileSync(marker(), JSON.stringify(pip));
    } finally {
      lock.close();
    }
  }

  return { install, missing, find: () => isInstalled() && python() };
}

/** PyPI's torch brings gigabytes of CUDA with it. */
export const trainerPython = pythonEnvironment('python-trainer', {
  conda: ['pytorch-cpu'],
  pip: [['trl==1.20.0', 'httpx', 'pydantic']],
});
