import { CoppiceError } from '../errors.js';
import type { Host } from './fleet.js';
import { stateOfHost } from './states.js';
import { canRestore, describePlatform, type Machine, type Platform, type SnapshotRef } from './machine.js';

export interface PlacementQuery {
  readonly machine: Machine;
  readonly snapshot?: SnapshotRef;
  /** A paused sandbox stays by its data; new sandboxes spread out. */
  readonly stayHome: boolean;
  /** Has had a hint, and may be preparing the VM. */
  readonly hintedHostId?: string;
}

export const mayTake = (host: Host, { platform }: Machine, now: number): boolean =>
  canRestore(host.platform, platform) && !host.draining && stateOfHost(host, now) !== 'lost';

/** Work takes a moment to reach the host that was picked for it, and only then can a report show it. */
const pickDelayMs = 1000;
const maxPicksRemembered = 1024;

/** What this process has just sent to each host. Without it, all of a burst would go where the last reports point. */
export class RecentPicks {
  /** The times, by host. */
  readonly #picks = new Map<string, number[]>();
  readonly #order: string[] = [];

  add(hostId: string, now: number): void {
    this.#picks.set(hostId, [...(this.#picks.get(hostId) ?? []), now]);
    if (this.#order.push(hostId) <= maxPicksRemembered) return;
    const oldest = this.#order.shift() ?? '';
    this.#picks.get(oldest)?.shift();
    if (this.#picks.get(oldest)?.length === 0) this.#picks.delete(oldest);
  }

  notYetReportedBy({ hostId, reportedAt }: Host): number {
    return this.#picks.get(hostId)?.filter((at) => at + pickDelayMs > reportedAt).length ?? 0;
  }

  /** The hosts, with their builds and these picks counted as sandboxes. */
  addedTo(hosts: readonly Host[]): Host[] {
    return hosts.map((host) => ({
      ...host,
      sandboxes: host.sandboxes + (host.builds ?? 0) + this.notYetReportedBy(host),
    }));
  }
}

/** How well a host suits. More is better, and true counts as 1. */
type Measure = (host: Host) => number | boolean;

/** Reports lag, so this much chance keeps a burst from landing on one host, which has the last word anyway. */
const jitter = 0.1;

/** Best first. Each criterion decides only among hosts that tie on those before it, and chance is added to the last. */
function rankHosts(hosts: readonly Host[], criteria: readonly Measure[], random: () => number): Host[] {
  const last = criteria.length - 1;
  const scored = hosts.map((host) => ({
    host,
    scores: criteria.map((measure, at) => Number(measure(host)) + (at === last ? jitter * random() : 0)),
  }));
  return scored.sort((a, b) => firstDifference(b.scores, a.scores)).map(({ host }) => host);
}

function firstDifference(these: readonly number[], those: readonly number[]): number {
  return these.map((score, at) => score - (those[at] ?? 0)).find(Boolean) ?? 0;
}

/** One criterion made of several, of which each can outweigh another. */
function weightedSum(terms: readonly (readonly [weight: number, measure: Measure])[]): Measure {
  return (host) => terms.reduce((sum, [weight, measure]) => sum + weight * Number(measure(host)), 0);
}

/** From 0 to 1. A host that has used a layer has used those beneath it. */
function shareOfLayers({ cache }: Host, layerIds: readonly string[] = []): number {
  return (layerIds.findLastIndex((id) => cache.layerIds?.includes(id)) + 1) / Math.max(1, layerIds.length);
}

/** The hosts that may take a sandbox, best first. */
export function hostsForSandbox(
  hosts: readonly Host[],
  query: PlacementQuery,
  now: number,
  random: () => number,
): Host[] {
  const { machine, snapshot, stayHome, hintedHostId } = query;
  const compatible = hosts.filter((host) => canRestore(host.platform, machine.platform));
  if (compatible.length === 0) {
    throw new CoppiceError('NoCapacity', `No host runs ${describePlatform(machine.platform)}`);
  }
  const isHome = (host: Host): boolean => host.hostId === snapshot?.hostId;
  const isCached = (host: Host): boolean =>
    snapshot !== undefined && host.cache.snapshotIds.includes(snapshot.snapshotId);
  const home = stayHome ? compatible.find(isHome) : undefined;
  const suitability = weightedSum([
    [1, ({ memory }) => memory.roomMb / Math.max(1, memory.roomMb + memory.promisedMb)],
    // Or a host with much memory and the template cached would get every sandbox, however busy it was.
    [-1, ({ sandboxes, cpus = 1 }) => sandboxes / (sandboxes + cpus)],
    [0.25, (host) => isHome(host) || isCached(host)],
    [0.5, (host) => shareOfLayers(host, snapshot?.layerIds)],
    // Enough to outweigh chance, and no more: the API guessed from older reports.
    [1.5 * jitter, ({ hostId }) => hostId === hintedHostId],
    [2, (host) => home !== undefined && isHome(host)],
    [-4, ({ memory }) => memory.roomMb < machine.memoryMb],
    // Still tried, last: every host looks silent while the store is down.
    [-8, (host) => stateOfHost(host, now) === 'silent'],
    // A checkpoint may need more than its template did. Its home may have been upgraded since, so this is only a hint.
    [-6, (host) => home !== undefined && !canRestore(host.platform, home.platform)],
  ]);
  const willing = compatible.filter((host) => mayTake(host, machine, now));
  return rankHosts(willing, [suitability], random);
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

/** The given hosts, best first for a step of a build. */
export function hostsForBuild(hosts: readonly Host[], query: BuildQuery, random: () => number): Host[] {
  const { memoryMb, platform, hostId, isDurable } = query;
  const criteria: Measure[] = [
    (host) => platform !== undefined && canRestore(host.platform, platform),
    ({ memory }) => memory.roomMb >= memoryMb,
    // No other host can get the last snapshot yet.
    (host) => host.hostId === hostId && !isDurable,
    // What a host with a newer kernel builds, the others cannot run.
    (host) => platform !== undefined && canRestore(platform, host.platform),
    ({ builds = 0, cpus = 1 }) => -builds / cpus,
    (host) => host.hostId === hostId,
    ({ memory }) => memory.roomMb / (1 + memory.roomMb + memory.promisedMb),
  ];
  return rankHosts(hosts, criteria, random);
}
