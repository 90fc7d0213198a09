/** The OCI layout in a build's own folder. */
import { createHash } from 'node:crypto';
import { mkdir, open, readFile, rename, writeFile } from 'node:fs/promises';
import { dirname, join } from 'node:path';
import { z } from 'zod';
import { buildLimits } from '../../domain/templates/build.js';
import { CoppiceError } from '../../domain/errors.js';
import { sha256 } from '../../domain/keys.js';
import type { Workplace } from './programs.js';

/** Relative to the build's folder, whose path may hold a colon. */
export const pulledImage = 'layout:image';

/** Never fails, since a guest's output has nowhere to go back to. */
export type Sink = (data: Buffer) => Promise<void>;

const descriptorSchema = z.object({
  mediaType: z.string(),
  digest: z.string().regex(/^\w+:[0-9a-f]+$/),
  size: z.number(),
});
export type Descriptor = z.infer<typeof descriptorSchema>;

const blobPath = ({ folder }: Workplace, digest: string): string =>
  join(folder, 'layout/blobs', digest.replace(':', '/'));

const describe = (type: string, hash: string, size: number): Descriptor => ({
  mediaType: `application/vnd.oci.image.${type}`,
  digest: `sha256:${hash}`,
  size,
});

/** The blobs of the layout's image, lowest first. */
export async function layersIn(place: Workplace): Promise<Descriptor[]> {
  const readJson = async (path: string): Promise<unknown> => JSON.parse(await readFile(path, 'utf8'));
  const index = z
    .object({ manifests: z.tuple([descriptorSchema]) })
    .parse(await readJson(join(place.folder, 'layout/index.json')));
  return z
    .object({ layers: z.array(descriptorSchema) })
    .parse(await readJson(blobPath(place, index.manifests[0].digest))).layers;
}

/** skopeo does not fetch a blob that its destination seems to have. */
export async function pretendToHave(place: Workplace, digests: readonly string[]): Promise<void> {
  for (const digest of digests) {
    await mkdir(dirname(blobPath(place, digest)), { recursive: true });
    await writeFile(blobPath(place, digest), '');
  }
}

/** Makes the layout's image one of just this blob. Whoever unpacks it checks it against `diffId`. */
export async function showOnly(
  place: Workplace,
  layer: Descriptor,
  diffId: string,
  config: object = {},
): Promise<void> {
  const layout = join(place.folder, 'layout');
  const putJson = async (type: string, value: object) => {
    const data = Buffer.from(JSON.stringify(value));
    await writeFile(blobPath(place, `sha256:${sha256(data)}`), data);
    return describe(type, sha256(data), data.length);
  };
  const rootfs = { type: 'layers', diff_ids: [diffId] };
  const manifest = await putJson('manifest.v1+json', {
    schemaVersion: 2,
    config: await putJson('config.v1+json', { os: 'linux', architecture: 'amd64', config, rootfs }),
    layers: [layer],
  });
  const manifests = [{ ...manifest, annotations: { 'org.opencontainers.image.ref.name': 'image' } }];
  await writeFile(join(layout, 'index.json'), JSON.stringify({ schemaVersion: 2, manifests }));
  await writeFile(join(layout, 'oci-layout'), JSON.stringify({ imageLayoutVersion: '1.0.0' }));
}

/** Makes an image of one layer, from the tar archive that `fill` writes. */
export async function writeLayout(
  place: Workplace,
  config: object,
  fill: (sink: Sink) => Promise<void>,
): Promise<void> {
  const { folder, signal } = place;
  const blobs = join(folder, 'layout/blobs/sha256');
  await mkdir(blobs, { recursive: true });
  const file = await open(join(blobs, 'partial'), 'w');
  const digest = createHash('sha256');
  const written: { bytes: number; fault?: Error } = { bytes: 0 };
  const sink: Sink = async (data) => {
    if (written.fault) return;
    try {
      signal.throwIfAborted();
      written.bytes += data.length;
      if (written.bytes > buildLimits.imageMb * 2 ** 20) {
        throw new CoppiceError('BadRequest', `The image has more than ${buildLimits.imageMb} MiB`);
      }
      digest.update(data);
      await file.appendFile(data);
    } catch (error) {
      written.fault = error as Error;
    }
  };
  await fill(sink).finally(() => file.close());
  if (written.fault) throw written.fault;

  const hash = digest.digest('hex');
  await rename(join(blobs, 'partial'), join(blobs, hash));
  const layer = describe('layer.v1.tar', hash, written.bytes);
  await showOnly(place, layer, layer.digest, config);
}
