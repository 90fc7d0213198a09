import { CoppiceError } from './errors.js';
import { type Host, stateOfHost } from './fleet.js';
import { canRestore, describePlatform, type Machine, type SnapshotRef } from './machine.js';

export interface PlacementQuery {
  readonly machine: Machine;
  readonly snapshot?: SnapshotRef;
  /** A paused sandbox stays by its data; new sandboxes spread out. */
  readonly stayHome: boolean;
}

const weights = { cached: 0.25, busy: -1, home: 2, noRoom: -4, unlikeHome: -6, silent: -8, jitter: 0.1 };

function score(host: Host, { machine, snapshot, stayHome }: PlacementQuery, now: number): number {
  const { roomMb, promisedMb } = host.memory;
  const isHome = host.hostId === snapshot?.hostId;
  const isCached = isHome || (snapshot !== undefined && host.cache.snapshotIds.includes(snapshot.snapshotId));
  return (
    roomMb / Math.max(1, roomMb + promisedMb) +
    // Or a host with much memory and the template cached would get every sandbox, however busy it was.
    (weights.busy * host.sandboxes) / (host.sandboxes + (host.cpus ?? 1)) +
    (isCached ? weights.cached : 0) +
    (isHome && stayHome ? weights.home : 0) +
    (roomMb < machine.memoryMb ? weights.noRoom : 0) +
    // Still tried, last: every host looks silent while the store is down.
    (stateOfHost(host, now) === 'silent' ? weights.silent : 0)
  );
}

/** Best first. Reports lag, so the jitter keeps a burst from landing on one host, which has the last word anyway. */
export function rankHosts(hosts: readonly Host[], query: PlacementQuery, now: number, random: () => number): Host[] {
  const compatible = hosts.filter((host) => canRestore(host.platform, query.machine.platform));
  if (compatible.length === 0) {
    throw new CoppiceError('NoCapacity', `No host runs ${describePlatform(query.machine.platform)}`);
  }
  // A checkpoint may need more than its template did. Its home may have been upgraded since, so this is only a hint.
  const home = query.stayHome ? compatible.find(({ hostId }) => hostId === query.snapshot?.hostId) : undefined;
  const doubt = (host: Host): number => (home && !canRestore(host.platform, home.platform) ? weights.unlikeHome : 0);
  return compatible
    .filter((host) => !host.draining && stateOfHost(host, now) !== 'lost')
    .map((host) => ({ host, score: score(host, query, now) + doubt(host) + weights.jitter * random() }))
    .sort((a, b) => b.score - a.score)
    .map(({ host }) => host);
}
