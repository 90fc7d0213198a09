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

/** The hosts. Each writes its own report and reliance, and only the cluster writes its verdict. */
export class Fleet {
  readonly reports: Records<HostReport>;
  readonly reliances: Records<HostRoots>;
  readonly #verdicts: Records<HostStanding>;
  readonly #refresh = new SharedWork<Host[]>();
  #known: { hosts: Host[]; at: number } | undefined;

  constructor(store: ObjectStore) {
    this.reports = new Records(store, 'hosts/reports/', hostReportSchema);
    this.reliances = new Records(store, 'hosts/reliances/', hostRootsSchema);
    this.#verdicts = new Records(store, 'hosts/verdicts/', hostStandingSchema);
  }

  async verdict(hostId: string): Promise<HostStanding> {
    return (await this.#verdicts.get(hostId)) ?? goodStanding;
  }

  /** Generations only rise. */
  async decide(hostId: string, change: Partial<HostStanding>): Promise<void> {
    const revokedGeneration = Math.max(change.revokedGeneration ?? 0, change.lostGeneration ?? 0);
    // Whatever a damaged verdict said, it cannot have revoked more than the newest generation. With no report to
    // name that, the caller is the host's watch, which knows it.
    if (revokedGeneration > 0 && revokedGeneration >= ((await this.reports.getIfReadable(hostId))?.generation ?? 0)) {
      await this.#verdicts.replaceDamaged(hostId, { ...goodStanding, revokedGeneration });
    }
    try {
      await this.#verdicts.update(hostId, (current = goodStanding) => ({
        revokedGeneration: Math.max(current.revokedGeneration, revokedGeneration),
        lostGeneration: Math.max(current.lostGeneration, change.lostGeneration ?? 0),
        draining: change.draining ?? current.draining,
      }));
    } catch (error) {
      // An unreadable verdict already counts as draining.
      if (!(error instanceof UnreadableRecord && change.draining && revokedGeneration === 0)) throw error;
    }
  }

  /** The last generation that the host can have had, even if one of its records is unreadable. 0 for a new host. */
  async lastGeneration(hostId: string): Promise<number> {
    const [report, verdict] = await Promise.all([
      this.reports.getIfReadable(hostId),
      this.#verdicts.getIfReadable(hostId),
    ]);
    if (report) return Math.max(report.generation, verdict?.revokedGeneration ?? 0);
    // A host revokes all that came before a generation, and then takes the next.
    const known = await this.#verdicts.get(hostId);
    return known ? known.revokedGeneration + 1 : 0;
  }

  /** The verdict stays, so that a later host of that name goes on counting generations. */
  async forget(hostId: string): Promise<void> {
    await this.reliances.delete(hostId);
    await this.reports.delete(hostId);
  }

  /** A host with an unreadable report is left out. One with an unreadable verdict counts as draining. */
  async survey(): Promise<{ hosts: Host[]; unreadable: Map<string, UnreadableRecord> }> {
    const at = performance.now();
    const [reports, verdicts] = await Promise.all([this.reports.survey(), this.#verdicts.survey()]);
    const hosts = [...reports.readable].map(([hostId, report]) => ({
      ...report,
      ...(verdicts.readable.get(hostId) ?? { ...goodStanding, draining: verdicts.unreadable.has(hostId) }),
    }));
    if (at >= (this.#known?.at ?? 0)) this.#known = { hosts, at };
    // That of a host which has been forgotten decides nothing.
    const verdictsInUse = [...verdicts.unreadable].filter(([hostId]) => reports.readable.has(hostId));
    return { hosts, unreadable: new Map([...verdictsInUse, ...reports.unreadable]) };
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

  /** At most `maxAgeMs` old while the store answers promptly, and otherwise the last that was read. */
  async recent(maxAgeMs = freshMs): Promise<Host[]> {
    const known = this.#known;
    if (known?.hosts.length && performance.now() - known.at < maxAgeMs) return known.hosts;
    const reading = this.#refresh.run('', () => this.read());
    if (!known) return reading;
    return (await within(patienceMs, 'Reading the fleet', reading).catch(ignore)) ?? known.hosts;
  }
}
