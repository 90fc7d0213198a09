/** Drives one build through the same routes as E2B's SDKs. */
import { setTimeout as sleep } from 'node:timers/promises';
import type { Connection } from '../connection.js';
import { type Archive, type BuildContext, imageArchive } from './archives.js';
import type { DockerStep } from './dockerfile.js';

export interface BuildOptions {
  readonly tag?: string[];
  readonly cpus?: number;
  readonly memoryMb?: number;
  readonly freeDiskMb?: number;
  readonly startCmd?: string;
  readonly readyCmd?: string;
  readonly cache: boolean;
  readonly request?: object;
  readonly onLine?: (line: string) => void;
}

export interface PackedStep {
  readonly type: string;
  readonly args: readonly string[];
  readonly archive?: Archive;
}

interface Status {
  readonly status: string;
  readonly reason?: { readonly message: string };
  readonly logEntries: readonly { readonly message: string }[];
}

const pollEveryMs = 250;

/** No image's name starts so. */
export const isLocalImage = (image: string): boolean => /^\.{0,2}\//.test(image);

export async function packSteps(steps: readonly DockerStep[], context: BuildContext): Promise<PackedStep[]> {
  const packed: PackedStep[] = [];
  for (const step of steps) {
    if (step.type === 'COPY') {
      const archive = await context.pack(step.sources, step.isAdd);
      packed.push({ type: 'COPY', args: [archive.source, step.destination, step.owner, step.mode], archive });
    } else packed.push(step);
  }
  return packed;
}

/** From variables, since `ps` would show a flag. */
function credentials() {
  const { COPPICE_REGISTRY_USERNAME: username, COPPICE_REGISTRY_PASSWORD: password } = process.env;
  if (!username && !password) return undefined;
  if (!username || !password) throw new Error('Set both COPPICE_REGISTRY_USERNAME and COPPICE_REGISTRY_PASSWORD');
  return { type: 'registry', username, password };
}

export async function follow(api: Connection, buildPath: string, onLine?: (line: string) => void): Promise<void> {
  for (let offset = 0; ;) {
    const { status, reason, logEntries } = await api.patiently(() =>
      api.call<Status>('GET', `${buildPath}/status?logsOffset=${offset}`),
    );
    for (const { message } of logEntries) onLine?.(message);
    offset += logEntries.length;
    if (logEntries.length > 0) continue;
    if (status === 'ready') return;
    if (status === 'error') throw new Error(reason?.message ?? 'The build failed');
    await sleep(pollEveryMs);
  }
}

/** Returns the build's path and its `name:tag`. */
export async function startBuild(
  api: Connection,
  name: string,
  from: string,
  steps: readonly PackedStep[],
  options: BuildOptions,
): Promise<{ path: string; reference: string }> {
  const image = isLocalImage(from) ? await imageArchive(from) : undefined;
  const [, fromTemplate] = /^template:(.+)$/.exec(from) ?? [];
  const source = image
    ? { fromImageUpload: image.hash }
    : fromTemplate
      ? { fromTemplate }
      : { fromImage: from, fromImageRegistry: credentials() };
  const { tag: tags, cpus: cpuCount, memoryMb: memoryMB, freeDiskMb: minFreeDiskMb, startCmd, readyCmd } = options;
  const asked = await api.call<{ templateID: string; buildID: string; names: string[]; tags: string[] }>(
    'POST',
    '/v3/templates',
    { name, tags, cpuCount, memoryMB, minFreeDiskMb },
  );
  for (const archive of [image, ...steps.map((step) => step.archive)]) {
    if (!archive) continue;
    const link = await api.call<{ present: boolean; url: string }>(
      'GET',
      `/templates/${asked.templateID}/files/${archive.hash}`,
    );
    if (!link.present || !options.cache) await api.upload('PUT', link.url, archive.open());
  }
  const buildPath = `/templates/${asked.templateID}/builds/${asked.buildID}`;
  await api.call('POST', `/v2${buildPath}`, {
    ...source,
    steps: steps.map(({ type, args, archive }) => ({ type, args, filesHash: archive?.hash })),
    startCmd,
    readyCmd,
    force: !options.cache,
    dockerDefaults: true,
    ...options.request,
  });
  return { path: buildPath, reference: `${asked.names[0] ?? name}:${asked.tags[0] ?? asked.buildID}` };
}

/** Returns the build's `name:tag`. */
export async function build(...asked: Parameters<typeof startBuild>): Promise<string> {
  const { path, reference } = await startBuild(...asked);
  await follow(asked[0], path, asked[4].onLine);
  return reference;
}
