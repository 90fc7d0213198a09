import { CoppiceError } from '../errors.js';
import { type Host, stateOfHost } from './fleet.js';
import { canRestore, describePlatform, type Machine, type Platform, type SnapshotRef } from './machine.js';

export interface PlacementQuery {
  readonly machine: Machine;
  readonly snapshot?: SnapshotRef;
  /** A paused sandbox stays by its data; new sandboxes spread out. */
  readonly stayHome: boolean;
}

export const mayTake = (host: Host, { platform }: Machine, now: number): boolean =>
  canRestore(host.platform, platform) && !host.draining && stateOfHost(host, now) !== 'lost';

/** Work takes a moment to reach the host that was picked for it, and only then can a report show it. */
const pickDelayMs = 1000;
const maxPicksRemembered = 1024;

/** What this process has just sent to each host. Without it, all of a burst would go where the last reports point. */
export class RecentPicks {
  readonly #picks: { hostId: string; at: number }[] = [];

  add(hostId: string, now: number): void {
    if (this.#picks.push({ hostId, at: now }) > maxPicksRemembered) this.#picks.shift();
  }

  notYetReportedBy({ hostId, reportedAt }: Host): number {
    return this.#picks.filter((pick) => pick.hostId === hostId && pick.at + pickDelayMs > reportedAt).length;
  }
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
    .filter((host) => mayTake(host, query.machine, now))
    .map((host) => ({ host, score: score(host, query, now) + doubt(host) + weights.jitter * random() }))
    .sort((a, b) => b.score - a.score)
    .map(({ host }) => host);
}

export interface BuildQuery {
  readonly memoryMb: number;
  /** What most hosts can run, or what the build starts from. */
  readonly platform?: Platform;
  /** Has the build's last snapshot. */
  readonly hostId?: string;
  /** The store has that snapshot too. */
  readonly isDurable?: boolean;
}

/** Among hosts that suit equally, the one with the fewest builds for its processors. */
export function bestBuildHost(hosts: readonly Host[], query: BuildQuery, random: () => number): Host | undefined {
  const { memoryMb, platform, hostId, isDurable } = query;
  const merits = (host: Host): number[] => [
    Number(platform !== undefined && canRestore(host.platform, platform)),
    Number(host.memory.roomMb >= memoryMb),
    Number(host.hostId === hostId && !isDurable),
    // What a host with a newer kernel builds, the others cannot run.
    Number(platform !== undefined && canRestore(platform, host.platform)),
    -(host.builds ?? 0) / (host.cpus ?? 1),
    Number(host.hostId === hostId),
    host.memory.roomMb / (1 + host.memory.roomMb + host.memory.promisedMb) + weights.jitter * random(),
  ];
  const ranked = hosts.map((host) => ({ host, merits: merits(host) }));
  ranked.sort((a, b) => b.merits.map((merit, at) => merit - (a.merits[at] ?? 0)).find(Boolean) ?? 0);
  return ranked[0]?.host;
}
