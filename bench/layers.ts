/** Twenty images in a real registry that differ only by a last layer of 1 MiB. */
import assert from 'node:assert/strict';
import { execFileSync } from 'node:child_process';
import { randomBytes } from 'node:crypto';
import { mkdtempSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { Template } from 'e2b';
import { mapLimited } from '../dist/domain/async.js';
import { sha256 } from '../dist/domain/keys.js';
import { Catalog } from '../dist/storage/catalog/catalog.js';
import { FolderStore } from '../dist/storage/stores/folder-store.js';
import { file, installRegistry, Registry, tarOf } from '../test/support/images.js';
import { diskBytesOf } from '../test/support/layered-images.js';
import { installStandInImages, standInLayout } from '../test/support/stand-in-images.js';
import { run, settle, withLocal } from './harness.js';
import { type Row, timed } from './rows.js';

const count = 20;
const mib = (bytes: number): string => `${(bytes / 2 ** 20).toFixed(1)} MiB`;

export async function installLayersTools(): Promise<void> {
  await installRegistry();
  await installStandInImages('toolchain');
}

interface RunningRegistry {
  readonly login: { readonly username: string; readonly password: string };
  push(layout: string, name: string): string;
  stop(): Promise<unknown>;
}

/** Gives each image's name, and the hash of its own file. */
function pushImages(registry: RunningRegistry, home: string): Promise<{ image: string; hash: string }[]> {
  const layout = join(home, 'layout');
  execFileSync('skopeo', [
    'copy',
    '--quiet',
    '--dest-compress-level=1',
    `oci:${standInLayout('toolchain')}:image`,
    `oci:${layout}:base`,
  ]);
  return mapLimited([...Array(count).keys()], 1, async (at) => {
    // A push blocks this process, and the registry stops once nobody has read its log for a while.
    await sleep(100);
    const content = randomBytes(1 << 20);
    writeFileSync(join(home, 'last.tar'), tarOf([file('own', '', { content })]));
    execFileSync('umoci', [
      'raw',
      'add-layer',
      '--image',
      `${layout}:base`,
      '--tag',
      `task${at}`,
      join(home, 'last.tar'),
    ]);
    return { image: registry.push(`${layout}:task${at}`, `tasks:${at}`), hash: sha256(content) };
  });
}

export async function benchLayers(): Promise<Row[]> {
  const home = mkdtempSync(join(tmpdir(), 'coppice-bench-'));
  const registry = (await Registry.start(join(home, 'registry'))) as unknown as RunningRegistry;
  try {
    const images = await pushImages(registry, home);
    return await withLocal({}, async (local) => {
      const catalog = new Catalog(new FolderStore(join(local.dataDir, 'store')));
      const storedBytes = async () => (await catalog.store.list('packs/')).reduce((sum, { bytes }) => sum + bytes, 0);
      await settle(local);
      const stored = [await storedBytes()];
      const names = images.map((_, at) => `image-${at}`);
      const times: number[] = [];
      for (const [at, { image }] of images.entries()) {
        const options = { ...local.options, cpuCount: 1, memoryMB: 256 };
        times.push(
          await timed(() => Template.build(Template().fromImage(image, registry.login), `image-${at}`, options)),
        );
        await settle(local);
        stored.push(await storedBytes());
        console.error(`image ${at + 1}: ${Math.round(times.at(-1) ?? 0)} ms`);
      }
      const last = await local.create({}, names.at(-1));
      assert.equal(await run(last, 'gcc --version > /dev/null && sha256sum < /own | cut -c -64'), images.at(-1)?.hash);

      const one = await diskBytesOf(catalog, names.slice(0, 1));
      const all = await diskBytesOf(catalog, names);
      const added = (images: number): number => (stored[images] ?? NaN) - (stored[0] ?? NaN);
      const seconds = (at: number): number => (times.at(at) ?? NaN) / 1000;
      return [
        {
          measure: `What the disks of ${count} images take in the store, against one`,
          figures: `${mib(all)} against ${mib(one)}`,
          target: { value: all / one, atMost: 1.5 },
        },
        {
          measure: 'The same with their memory and cached steps',
          figures: `${mib(added(count))} against ${mib(added(1))}`,
        },
        {
          measure: `The build of the last of ${count}, against the first`,
          figures: `${seconds(-1).toFixed(1)} against ${seconds(0).toFixed(1)} s`,
          target: { value: seconds(-1) / seconds(0), atMost: 0.5 },
          samples: { times },
        },
      ];
    });
  } finally {
    await registry.stop();
    rmSync(home, { recursive: true, force: true });
  }
}
