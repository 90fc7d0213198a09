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
import { Records, UnreadableRecord } from '../stores/records.js';

const hostRootsSchema = z.object({ snapshotIds: z.array(z.string()), keys: z.array(z.string()) });
export type HostRoots = z.infer<typeof hostRootsSchema>;

const freshMs = 1000;
const patienceMs = 300;

/** The hosts. Each alone writes its report and roots. Its standing has several writers, itself among them. */
export class Fleet {
  readonly reports: Records<HostReport>;
  readonly roots: Records<HostRoots>;
  readonly #standings: Records<HostStanding>;
  readonly #refresh = new SharedWork<Host[]>();
  #known: { hosts: Host[]; at: number } | undefined;

  constructor(store: ObjectStore) {
    this.reports = new Records(store, 'hosts/reports/', hostReportSchema);
    this.roots = new Records(store, 'hosts/reliances/', hostRootsSchema);
    this.#standings = new Records(store, 'hosts/verdicts/', hostStandingSchema);
  }

  async standing(hostId: string): Promise<HostStanding> {
    return (await this.#standings.get(hostId)) ?? goodStanding;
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
      await this.#standings.update(hostId, changed, { replaceDamaged });
    } catch (error) {
      // An unreadable standing already counts as draining.
      if (!(error instanceof UnreadableRecord && change.draining && revokedGeneration === 0)) throw error;
    }
  }

  /** The last generation that the host can have had, even if one of its records is unreadable. 0 for a new host. */
  async lastGeneration(hostId: string): Promise<number> {
    const [report, standing] = await Promise.all([
      this.reports.getIfReadable(hostId),
      this.#standings.getIfReadable(hostId),
    ]);
    if (report) return Math.max(report.generation, standing?.revokedGeneration ?? 0);
    // A host revokes all that came before a generation, and then takes the next.
    const known = await this.#standings.get(hostId);
    return known ? known.revokedGeneration + 1 : 0;
  }

  /** The standing stays, so that a later host of that name goes on counting generations. */
  async forget(hostId: string): Promise<void> {
    await this.roots.delete(hostId);
    await this.reports.delete(hostId);
  }

  /** A host with an unreadable report is left out. One with an unreadable standing counts as draining. */
  async survey(): Promise<{ hosts: Host[]; unreadable: Map<string, UnreadableRecord> }> {
    const at = performance.now();
    const [reports, standings] = await Promise.all([this.reports.survey(), this.#standings.survey()]);
    const hosts = [...reports.readable].map(([hostId, report]) => ({
      ...report,
      ...(standings.readable.get(hostId) ?? { ...goodStanding, draining: standings.unreadable.has(hostId) }),
    }));
    if (at >= (this.#known?.at ?? 0)) this.#known = { hosts, at };
    // That of a host which has been forgotten decides nothing.
    const standingsInUse = [...standings.unreadable].filter(([hostId]) => reports.readable.has(hostId));
    return { hosts, unreadable: new Map([...standingsInUse, ...reports.unreadable]) };
  }

  async read(): Promise<Host[]> {
    return (await this.survey()).hosts;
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
