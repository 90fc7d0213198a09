/** The OCI layout in a build's own folder. */
import { createHash } from 'node:crypto';
import { mkdir, open, rename, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { buildLimits } from '../../domain/templates/build.js';
import { CoppiceError } from '../../domain/errors.js';
import { sha256 } from '../../domain/keys.js';
import type { Workplace } from './programs.js';

/** Relative to the build's folder, whose path may hold a colon. */
export const pulledImage = 'layout:image';

/** Never fails, since a guest's output has nowhere to go back to. */
export type Sink = (data: Buffer) => Promise<void>;

/** Makes an image of one layer, from the tar archive that `fill` writes. */
export async function writeLayout(
  { folder, signal }: Workplace,
  config: object,
  fill: (sink: Sink) => Promise<void>,
): Promise<void> {
  const layout = join(folder, 'layout');
  const blobs = join(layout, 'blobs/sha256');
  const describe = (type: string, hash: string, size: number) => ({
    mediaType: `application/vnd.oci.image.${type}`,
    digest: `sha256:${hash}`,
    size,
  });
  const putJson = async (type: string, value: object) => {
    const data = Buffer.from(JSON.stringify(value));
    await writeFile(join(blobs, sha256(data)), data);
    return describe(type, sha256(data), data.length);
  };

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
  const rootfs = { type: 'layers', diff_ids: [layer.digest] };
  const manifest = await putJson('manifest.v1+json', {
    schemaVersion: 2,
    config: await putJson('config.v1+json', { os: 'linux', architecture: 'amd64', config, rootfs }),
    layers: [layer],
  });
  const manifests = [{ ...manifest, annotations: { 'org.opencontainers.image.ref.name': 'image' } }];
  await writeFile(join(layout, 'index.json'), JSON.stringify({ schemaVersion: 2, manifests }));
  await writeFile(join(layout, 'oci-layout'), JSON.stringify({ imageLayoutVersion: '1.0.0' }));
}
