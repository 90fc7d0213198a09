/** What an image's source says of its layers, before any is fetched. */
import { z } from 'zod';
import { parseJson } from '../../domain/rl/any-json.js';

/** `diffId` is the hash of its tar archive, and `digest` that of its blob. */
export interface LayerFacts {
  readonly diffId: string;
  readonly digest: string;
  /** Of the blob, or 0 if that is not known. */
  readonly bytes: number;
}

/** Runs `skopeo inspect`. */
type Inspect = (image: string, ...flags: string[]) => Promise<Buffer>;

const digest = z.string().regex(/^sha(256|512):[0-9a-f]{64,128}$/);
const configSchema = z.object({ rootfs: z.object({ diff_ids: z.array(digest) }) });
const manifestSchema = z.object({ layers: z.array(z.object({ digest, size: z.number() })) });
const platform = z.object({ os: z.string(), architecture: z.string() }).optional();
const indexSchema = z.object({ manifests: z.array(z.object({ digest, platform })) });
const summarySchema = z.object({ Layers: z.array(digest) });

const read = <Value>(schema: z.ZodType<Value>, data: Buffer): Value | undefined =>
  schema.safeParse(parseJson(data.toString())).data;

async function blobsOf(image: string, inspect: Inspect): Promise<{ digest: string; size: number }[]> {
  let manifest = await inspect(image, '--raw');
  const own = read(indexSchema, manifest)?.manifests.find(
    (each) => each.platform?.os === 'linux' && each.platform.architecture === 'amd64',
  );
  // Only a registry's images can be named by their digest.
  if (own && image.startsWith('docker://')) manifest = await inspect(image.replace(/@.*/, `@${own.digest}`), '--raw');
  const { layers } = read(manifestSchema, manifest) ?? {};
  if (layers) return layers;
  return (
    read(summarySchema, await inspect(image, '--no-tags'))?.Layers.map((each) => ({ digest: each, size: 0 })) ?? []
  );
}

/** None if its configuration and its manifest disagree. */
export async function describeLayers(image: string, config: Buffer, inspect: Inspect): Promise<LayerFacts[]> {
  const diffIds = read(configSchema, config)?.rootfs.diff_ids ?? [];
  const blobs = await blobsOf(image, inspect);
  if (diffIds.length !== blobs.length) return [];
  return blobs.map((blob, at) => ({ diffId: diffIds[at] ?? '', digest: blob.digest, bytes: blob.size }));
}
