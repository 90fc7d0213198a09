import { cpSync, readdirSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import { readConfig } from '../../dist/domain/process/config.js';
import { run, step } from '../../dist/infra/setup/steps.js';
import { repository } from '../support/processes.js';
import { findPackagePython, makeVenv } from '../support/tools.js';

export const installedFrom = (source) => join(readConfig(process.env).cacheDir, 'installed-python-package', source);

/** Installs this checkout's Python package in two fresh environments: from its wheel, and from a git URL. */
export default async function installPythonPackage() {
  if (!findPackagePython()) return;
  await step('Installing the Python package from its wheel and from git', async () => {
    rmSync(installedFrom('.'), { recursive: true, force: true });
    // A copy, so that what has not been committed yet is tested too.
    const copy = installedFrom('repository');
    for (const name of ['python', '.gitignore']) cpSync(join(repository, name), join(copy, name), { recursive: true });
    await run(
      ['sh', '-c', 'git init -q && git add -A && git -c user.name=test -c user.email=test@localhost commit -qm copy'],
      { cwd: copy },
    );
    const wheels = installedFrom('wheels');
    await run([findPackagePython(), '-m', 'pip', 'wheel', '-q', '--no-deps', '-w', wheels, join(copy, 'python')]);
    await makeVenv(installedFrom('wheel'), [join(wheels, readdirSync(wheels)[0])]);
    await makeVenv(installedFrom('git'), [`git+file://${copy}#subdirectory=python`]);
  });
}
