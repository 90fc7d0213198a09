import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import type { Config } from '../../domain/process/config.js';
import { sha256 } from '../../domain/keys.js';
import { packageRoot, withDebianKeys } from './guest-files.js';
import { makeFolder, run, takeLock } from './steps.js';

const recipe = join(packageRoot, 'infra/setup/buildkit-image.sh');

/** Debian 13 with Docker. It is made on first need, since many clusters never have one. */
export function buildKitImage({ cacheDir }: Pick<Config, 'cacheDir'>) {
  const version = sha256(readFileSync(recipe)).slice(0, 12);
  const folder = join(cacheDir, `buildkit-${version}`);
  return {
    version,
    /** Returns the path of a tar archive of its files. */
    async ensure(): Promise<string> {
      // Several hosts on one machine share the cache.
      const lock = await takeLock('buildkit');
      try {
        await makeFolder(folder, "Making BuildKit's image from Debian 13 (about a minute)", async (cwd) => {
          await run([...withDebianKeys, 'sh', recipe], { asRoot: true, cwd });
        });
      } finally {
        lock.close();
      }
      return join(folder, 'root.tar');
    },
  };
}
