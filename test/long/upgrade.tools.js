import { join } from 'node:path';
import { readConfig } from '../../dist/domain/process/config.js';
import { makeFolder, run } from '../../dist/infra/setup/steps.js';
import { repository } from '../support/processes.js';

/** The first release, and so the first format. */
const commit = '49b9712';
export const firstRelease = join(readConfig(process.env).cacheDir, `release-${commit}`);

export default async function installFirstRelease() {
  await makeFolder(firstRelease, `Unpacking the release ${commit}`, (cwd) =>
    run(['sh', '-c', 'git -C "$1" archive "$2" | tar --extract', 'sh', repository, commit], { cwd }),
  );
  await run([process.execPath, 'bin/coppice.js', 'setup'], { cwd: firstRelease });
}
