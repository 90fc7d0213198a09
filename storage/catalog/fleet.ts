import { z } from 'zod';
import { ignore, SharedWork, within } from '../../domain/async.js';
import {
  type Host,
  type HostReport,
  hostReportSchema,
  type HostStanding,
  hostStandingSchema,
  goodStanding,
} from '../../domain/fleet/fleet.js';
import type { ObjectStore } from '../stores/object-store.js';
import { Records, type Survey, UnreadableRecord } from '../stores/records.js';

const hostRootsSchema = z.object({ snapshotIds: z.array(z.string()), keys: z.array(z.string()) });
export type HostRoots = z.infer<typeof hostRootsSchema>;

const digestSchema = z.object({
  staleAt: z.number(),
  hosts: z.array(hostReportSchema.extend(hostStandingSchema.shape)),
  unreadable: z.array(z.tuple([z.string(), z.object({ key: z.string(), isNewer: z.boolean() })])),
});

/** Any fewer are as cheaply read one by one, and then with no delay. */
export const hostsForDigest = 8;
const freshMs = 1000;
const patienceMs = 300;

export interface FleetView {
  readonly hosts: Host[];
  readonly unreadable: Map<string, UnreadableRecord>;
}

/** A host with an unreadable report is left out. One with an unreadable standing counts as draining. */
export function viewOfRecords(reports: Survey<HostReport>, standings: Survey<HostStanding>): FleetView {
  const hosts = [...reports.readable].map(([hostId, report]) => ({
    ...report,
    ...(standings.readable.get(hostId) ?? { ...goodStanding, draining: standings.unreadable.has(hostId) }),
  }));
  // That of a host which has been forgotten decides nothing.
  const standingsInUse = [...standings.unreadable].filter(([hostId]) => reports.readable.has(hostId));
  return { hosts, unreadable: new Map([...standingsInUse, ...reports.unreadable]) };
}

/**
 * The hosts. Each alone writes its report and roots. Its standing has several writers, itself among them. One surveyor
 * (fleet-surveyor.ts) folds those into a digest, which guides everyone's choices. No promise rests on it.
 */
export class Fleet {
  readonly reports: Records<HostReport>;
  readonly roots: Records<HostRoots>;
  readonly standings: Records<HostStanding>;
  /** These two have one record each, `all`, and only while the fleet is large. */
  readonly digests: Records<z.infer<typeof digestSchema>>;
  readonly addresses: Records<string[]>;
  readonly #refresh = new SharedWork<Host[]>();
  #known: { hosts: Host[]; at: number } | undefined;

  constructor(store: ObjectStore) {
    this.reports = new Records(store, 'hosts/reports/', hostReportSchema);
    this.roots = new Records(store, 'hosts/reliances/', hostRootsSchema);
    this.standings = new Records(store, 'hosts/verdicts/', hostStandingSchema);
    this.digests = new Records(store, 'hosts/digest/', digestSchema);
    this.addresses = new Records(store, 'hosts/addresses/', z.array(z.string()));
  }

  async standing(hostId: string): Promise<HostStanding> {
    return (await this.standings.get(hostId)) ?? goodStanding;
  }

  /** Generations only rise. */
  async decide(hostId: string, change: Partial<HostStanding>): Promise<void> {
    const revokedGeneration = Math.max(change.revokedGeneration ?? 0, change.lostGeneration ?? 0);
    // Whatever a damaged standing said, it cannot have revoked more than the newest generation. With no report to
    // name that, the caller is the host's watch, which knows it.
    const replaceDamaged =
      revokedGeneration > 0 && revokedGeneration >= ((await this.reports.getIfReadable(hostId))?.generation ?? 0);
    const changed = (current = goodStanding): HostStanding => ({
      revokedGeneration: Math.max(current.revokedGeneration, revokedGeneration),
      lostGeneration: Math.max(current.lostGeneration, change.lostGeneration ?? 0),
      draining: change.draining ?? current.draining,
    });
    try {
      await this.standings.update(hostId, changed, { replaceDamaged });
    } catch (error) {
      // An unreadable standing already counts as draining.
      if (!(error instanceof UnreadableRecord && change.draining && revokedGeneration === 0)) throw error;
    }
  }

  /** The last generation that the host can have had, even if one of its records is unreadable. 0 for a new host. */
  async lastGeneration(hostId: string): Promise<number> {
    const [report, standing] = await Promise.all([
      this.reports.getIfReadable(hostId),
      this.standings.getIfReadable(hostId),
    ]);
    if (report) return Math.max(report.generation, standing?.revokedGeneration ?? 0);
    // A host revokes all that came before a generation, and then takes the next.
    const known = await this.standings.get(hostId);
    return known ? known.revokedGeneration + 1 : 0;
  }

  /** The standing stays, so that a later host of that name goes on counting generations. */
  async forget(hostId: string): Promise<void> {
    await this.roots.delete(hostId);
    await this.reports.delete(hostId);
  }

  #remember(view: FleetView, at: number): FleetView {
    if (at >= (this.#known?.at ?? 0)) this.#known = { hosts: view.hosts, at };
    return view;
  }

  /** From the hosts' own records, at two requests for each. */
  async survey(): Promise<FleetView> {
    const at = performance.now();
    return this.#remember(viewOfRecords(...(await Promise.all([this.reports.survey(), this.standings.survey()]))), at);
  }

  /** Nothing while the fleet is small, or nobody surveys it. */
  async digest(): Promise<FleetView | undefined> {
    const at = performance.now();
    const digest = await this.digests.getIfReadable('all');
    if (!digest || Date.now() > digest.staleAt) return undefined;
    const unreadable = digest.unreadable.map(
      ([id, { key, isNewer }]) => [id, new UnreadableRecord(key, isNewer)] as const,
    );
    return this.#remember({ hosts: digest.hosts, unreadable: new Map(unreadable) }, at);
  }

  /** In one request if the fleet is large, and then a moment behind. */
  async view(): Promise<FleetView> {
    const isSmall = this.#known !== undefined && this.#known.hosts.length < hostsForDigest;
    return (isSmall ? undefined : await this.digest()) ?? this.survey();
  }

  async read(): Promise<Host[]> {
    return (await this.view()).hosts;
  }

  /** Where the hosts are. In a large fleet this is a small part of the digest, since every host reads it. */
  async urls(): Promise<string[]> {
    return (await this.addresses.getIfReadable('all')) ?? (await this.recent()).map(({ url }) => url);
  }

  /** For the collector, which must hear from every host. */
  async readOrFail(): Promise<Host[]> {
    const { hosts, unreadable } = await this.survey();
    for (const error of unreadable.values()) throw error;
    return hosts;
  }

  /** For a guess that cannot wait for the store. */
  lastKnown(): { hosts: readonly Host[]; readAt: number } {
    const { hosts = [], at = 0 } = this.#known ?? {};
    return { hosts, readAt: Math.round(Date.now() - (performance.now() - at)) };
  }

  /** At most `maxAgeMs` old while the store answers promptly, and otherwise the last that was read. */
  async recent(maxAgeMs = freshMs): Promise<Host[]> {
    const known = this.#known;
    if (known?.hosts.length && performance.now() - known.at < maxAgeMs) return known.hosts;
    const reading = this.#refresh.run('', () => this.read());
    if (!known) return reading;
    return (await within(patienceMs, 'Reading the fleet', reading).catch(ignore)) ?? known.hosts;
  }
}
