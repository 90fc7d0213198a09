/** Brings an image, from wherever it is, into a build's own folder. */
import { createWriteStream, existsSync } from 'node:fs';
import { mkdir, rm, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { pipeline } from 'node:stream/promises';
import { extract } from 'tar';
import { buildLimits, type ImageSource, type Upload } from '../../domain/templates/build.js';
import { CoppiceError, messageOf } from '../../domain/errors.js';
import { fullNameOf, type ImageMap } from '../../domain/templates/image-name.js';
import { type Keys, sha256 } from '../../domain/keys.js';
import type { Uploads } from '../../storage/catalog/uploads.js';
import { type ImageConfig, readImageConfig } from './image-config.js';
import { describeLayers, type LayerFacts } from './layer-facts.js';
import { noRoomForImage, runProgram, spareDiskBytes, type Workplace } from './programs.js';

/** Called before any layer is fetched, with none where the source does not describe them. */
export type BeforeLayers = (layers: readonly LayerFacts[]) => Promise<void>;

export interface FoundImage {
  /** Changes when the image does. */
  readonly digest: string;
  /** `destination` is as skopeo names it. */
  pull(place: Workplace, destination: string, beforeLayers?: BeforeLayers): Promise<ImageConfig>;
}

export interface ImageParts {
  readonly keys: Keys;
  readonly uploads: Uploads;
  readonly imageMap: ImageMap;
}

export const skopeoIn = ({ folder }: Workplace) => [
  'skopeo',
  '--override-os=linux',
  '--override-arch=amd64',
  `--tmpdir=${folder}`,
];

/** A mirror gets the host's own login, and any other registry does not. */
export const accessFlagsOf = ({ isPlainHttp, isMapped }: { isPlainHttp: boolean; isMapped: boolean }): string[] => [
  ...(isPlainHttp ? ['tls-verify=false'] : []),
  ...(isMapped ? [] : ['no-creds']),
];

export async function copyImage(
  place: Workplace,
  failure: string,
  from: string,
  destination: string,
  flags: readonly string[] = [],
  beforeLayers?: BeforeLayers,
): Promise<ImageConfig> {
  const inspect = (image: string, ...what: string[]) =>
    runProgram(place, failure, [
      ...skopeoIn(place),
      'inspect',
      ...what,
      '--retry-times=2',
      ...flags.map((flag) => `--${flag}`),
      image,
    ]);
  // From the source, since an OCI layout has no place for SHELL and ONBUILD.
  const rawConfig = await inspect(from, '--config', '--raw');
  const config = readImageConfig(rawConfig);
  await beforeLayers?.(await describeLayers(from, rawConfig, inspect));
  // Every umoci reads gzip, and older ones read no zstd.
  const compression = destination.startsWith('oci:') ? ['--dest-compress-format=gzip', '--dest-compress-level=1'] : [];
  const sourceFlags = flags.map((flag) => `--src-${flag}`);
  const options = ['--quiet', '--retry-times=3', '--remove-signatures', ...compression, ...sourceFlags];
  await runProgram(place, failure, [...skopeoIn(place), 'copy', ...options, from, destination]);
  return config;
}

const layoutFile = /^(\.\/)?(oci-layout|index\.json|blobs\/sha(256|512)\/[0-9a-f]{64,128})$/;
const maxLayoutFiles = 4096;
const maxUnpackedBytes = buildLimits.uploadBytes;

/** Only plain files with the names of a layout are taken out, so no link or path in the archive means anything. */
async function pullUpload(
  place: Workplace,
  uploads: Uploads,
  upload: Upload,
  destination: string,
  beforeLayers?: BeforeLayers,
): Promise<ImageConfig> {
  const file = join(place.folder, 'upload.tar');
  const cwd = join(place.folder, 'upload');
  const failure = 'The upload is not an OCI or Docker archive of one image';
  await pipeline(uploads.read(upload), createWriteStream(file), { signal: place.signal });
  await mkdir(cwd);
  const room = spareDiskBytes(place);
  let files = 0;
  let bytes = 0;
  await extract({
    file,
    cwd,
    strict: true,
    preserveOwner: false,
    filter(path, entry) {
      const isFile = 'type' in entry && entry.type === 'File';
      if (place.signal.aborted || !isFile || !layoutFile.test(path)) return false;
      files++;
      if (files > maxLayoutFiles) return false;
      bytes += entry.size;
      return bytes <= Math.min(maxUnpackedBytes, room);
    },
  }).catch((error: unknown) => {
    throw new CoppiceError('BadRequest', `${failure}: ${messageOf(error)}`);
  });
  place.signal.throwIfAborted();
  if (bytes > room) throw noRoomForImage();
  const from = existsSync(join(cwd, 'index.json')) ? 'oci:upload' : 'docker-archive:upload.tar';
  const config = await copyImage(place, failure, from, destination, [], beforeLayers);
  for (const path of [file, cwd]) await rm(path, { recursive: true });
  return config;
}

/** Credentials go into `authFile`, which the caller deletes: on a command line `ps` would show them. */
export async function findImage(
  { keys, uploads, imageMap }: ImageParts,
  source: ImageSource,
  place: Workplace,
  authFile: string,
): Promise<FoundImage> {
  if (source.kind === 'archive') {
    return {
      digest: `upload:${source.upload.sha256}`,
      pull: (at, to, before) => pullUpload(at, uploads, source.upload, to, before),
    };
  }
  const failure = `Cannot pull '${source.name}'`;
  const inspect = async (from: string, flags: readonly string[] = []): Promise<string> => {
    const options = ['--raw', '--retry-times=2', ...flags.map((flag) => `--${flag}`)];
    return `sha256:${sha256(await runProgram(place, failure, [...skopeoIn(place), 'inspect', ...options, from]))}`;
  };
  const location = imageMap.locate(source.name);
  if (location.kind === 'template') {
    throw new CoppiceError('BadRequest', `${failure}: COPPICE_IMAGE_MAP differs between the API and this host`);
  }
  if (location.kind === 'local') {
    return {
      digest: await inspect(location.reference),
      pull: (at, to, before) => copyImage(at, failure, location.reference, to, [], before),
    };
  }

  const { image, isMapped } = location;
  let flags = accessFlagsOf(location);
  // A mirror never gets the caller's login.
  if (!isMapped && source.credentials) {
    const { username = '', password = '' } = keys.unseal(source.credentials);
    const auths = { [image.registry]: { auth: Buffer.from(`${username}:${password}`).toString('base64') } };
    await writeFile(authFile, JSON.stringify({ auths }), { mode: 0o600 });
    flags = flags.map((flag) => (flag === 'no-creds' ? `authfile=${authFile}` : flag));
  }
  const digest = await inspect(`docker://${fullNameOf(image)}`, flags);
  // By digest, in case the tag has moved since.
  return {
    digest,
    pull: (at, to, before) => copyImage(at, failure, `docker://${fullNameOf({ ...image, digest })}`, to, flags, before),
  };
}
