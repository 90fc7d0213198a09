import { setTimeout as sleep } from 'node:timers/promises';
import { mapLimited } from '../../domain/async.js';
import { CoppiceError } from '../../domain/errors.js';
import type { Host } from '../../domain/fleet/fleet.js';
import { stateOfHost } from '../../domain/fleet/states.js';
import type { Catalog } from '../catalog/catalog.js';
import { checksumBytes } from '../envelope.js';
import type { Listed, ObjectStore } from '../stores/object-store.js';
import { decodeRootOf, manifestKey, tableKey } from './manifest.js';
import { packKey } from './pack.js';

/** Manifests go first, so that none is ever left pointing at something deleted. */
const collectedPrefixes = ['manifests/', 'tables/', 'packs/', 'probes/'];
const forgetLostHostAfterMs = 7 * 24 * 3600_000;

export interface CollectorOptions {
  /** Longer than a sandbox can take from looking a snapshot up to having it pinned on a host. */
  readonly graceMs: number;
  readonly isSandboxOpen: (sandboxId: string, parentId: string | undefined) => Promise<boolean>;
  readonly isWorkflowOpen: (workflowId: string) => Promise<boolean>;
  readonly signal?: AbortSignal;
}

export interface Collected {
  readonly objects: number;
  readonly bytes: number;
}

/** The keys that one collection has found to be in use. */
class Marks {
  readonly keys = new Set<string>();
  /** Of the manifests that it has read, by key. */
  readonly #checksums = new Map<string, { readonly offset: number; readonly hex: string }>();

  constructor(private readonly store: ObjectStore) {}

  async addSnapshot(snapshotId: string): Promise<void> {
    const key = manifestKey(snapshotId);
    this.keys.add(key);
    if (await this.#isAsRead(key)) return;
    const { data } = (await this.store.get(key)) ?? {};
    if (!data) return;
    const { memory, disk, packs } = decodeRootOf(snapshotId, data);
    for (const { tableId } of [...memory, ...disk]) this.keys.add(tableKey(tableId));
    for (const packId of packs) this.keys.add(packKey(packId));
    const offset = data.length - checksumBytes;
    this.#checksums.set(key, { offset, hex: data.toString('hex', offset) });
  }

  /** An upload that is repeated writes its manifest again, with other tables. */
  async #isAsRead(key: string): Promise<boolean> {
    const known = this.#checksums.get(key);
    if (!known) return false;
    return (await this.store.getRange(key, known.offset, checksumBytes))?.toString('hex') === known.hex;
  }
}

async function mark({ fleet, checkpoints, templates, stepCache, rl }: Catalog, marks: Marks): Promise<void> {
  // Hosts first: a host lets go of a snapshot only after a checkpoint or a name has taken it over.
  const hostRoots = [...(await fleet.roots.allOrFail()).values()];
  for (const key of hostRoots.flatMap(({ keys }) => keys)) marks.keys.add(key);
  const snapshotIds = new Set([
    ...hostRoots.flatMap(({ snapshotIds }) => snapshotIds),
    ...(await checkpoints.snapshotIds()),
    ...(await stepCache.snapshotIds()),
    ...[...(await rl.holds.allOrFail()).values()].flatMap((hold) => hold.snapshotIds),
    // After the holds, since an episode is kept before its hold goes.
    ...(await rl.kept.snapshotIds()),
    ...(await templates.snapshotIds()),
  ]);
  await mapLimited([...snapshotIds], 16, (snapshotId) => marks.addSnapshot(snapshotId));
}

/** Lost, or stopped after a drain that left it nothing. */
function isGone(host: Host): boolean {
  const state = stateOfHost(host, Date.now());
  return state === 'lost' || (state === 'silent' && host.draining && host.sandboxes + host.snapshotsNotDurable === 0);
}

/** The second report from now was begun after now, so its roots cover all that the host was doing. */
async function awaitFreshReports({ fleet }: Catalog, signal?: AbortSignal): Promise<void> {
  const before = new Map((await fleet.readOrFail()).map((host) => [host.hostId, host]));
  const deadline = Date.now() + 4 * Math.max(0, ...[...before.values()].map((host) => host.leaseMs));
  const isBehind = (host: Host): boolean =>
    !isGone(host) && host.beat < (before.get(host.hostId)?.beat ?? -Infinity) + 2;
  for (;;) {
    const behind = (await fleet.readOrFail()).find(isBehind);
    if (!behind) return;
    if (Date.now() > deadline) {
      const remedy = `If it is gone for good, run \`coppice hosts remove ${behind.hostId}\``;
      throw new CoppiceError(
        'WrongState',
        `Nothing was deleted: host ${behind.hostId} does not say what it uses. ${remedy}`,
      );
    }
    await sleep(250, undefined, { signal });
  }
}

/** What builds leave behind goes by age. Cached steps only lose their names here, and their snapshots below. */
async function sweepBuilds(
  { store, builds, buildLogs, stepCache, uploads, rl }: Catalog,
  now: number,
): Promise<Listed[]> {
  await stepCache.expire(now);
  // Logs are listed first: a build has its record before its first line.
  const logs = await buildLogs.pages();
  const kept = await builds.expire(now);
  const unused = [
    ...logs.filter(({ buildId }) => !kept.has(buildId)),
    ...(await uploads.expire(now)),
    ...(await rl.scratch.abandoned(now)),
  ];
  await mapLimited(unused, 16, ({ key }) => store.delete(key));
  return unused;
}

const totalOf = (objects: readonly Listed[]): Collected => ({
  objects: objects.length,
  bytes: objects.reduce((sum, { bytes }) => sum + bytes, 0),
});

/** Condemns what nothing refers to, waits, and deletes what still nothing refers to. */
export async function collectGarbage(catalog: Catalog, options: CollectorOptions): Promise<Collected> {
  const { store, fleet, checkpoints, rl } = catalog;
  for (const host of await fleet.read()) {
    if (isGone(host) && Date.now() - host.reportedAt > forgetLostHostAfterMs) await fleet.forget(host.hostId);
  }
  await mapLimited([...(await checkpoints.all())], 8, async ([sandboxId, { parentId }]) => {
    if (!(await options.isSandboxOpen(sandboxId, parentId))) await checkpoints.delete(sandboxId);
  });

  await rl.dropAbandonedHolds((workflowId) => options.isWorkflowOpen(workflowId));
  await rl.kept.expire();

  const swept = await sweepBuilds(catalog, Date.now());

  const listed = await mapLimited(collectedPrefixes, 1, (prefix) => store.list(prefix));
  const marks = new Marks(store);
  const unmarked = (): Listed[][] => listed.map((objects) => objects.filter(({ key }) => !marks.keys.has(key)));
  await mark(catalog, marks);
  if (unmarked().flat().length === 0) return totalOf(swept);

  await sleep(options.graceMs, undefined, { signal: options.signal });
  await awaitFreshReports(catalog, options.signal);
  await mark(catalog, marks);
  const doomed = unmarked();
  for (const objects of doomed) await mapLimited(objects, 16, ({ key }) => store.delete(key));
  return totalOf([...swept, ...doomed.flat()]);
}
