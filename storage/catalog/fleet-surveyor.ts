import { mapLimited } from '../../domain/async.js';
import type { HostReport, HostStanding, Silence } from '../../domain/fleet/fleet.js';
import { keysPerRequest } from '../stores/object-store.js';
import { asUnreadable, type Records, type Survey, UnreadableRecord } from '../stores/records.js';
import { type Fleet, type FleetView, hostsForDigest, viewOfRecords } from './fleet.js';

/** A digest has only the newest of the snapshots that a host has cached. */
const snapshotsInDigest = 16;
const readsAtOnce = 48;

/** A copy of one kind of record, kept up by a listing and a read of each that has changed. */
class Mirror<Value> {
  #copies = new Map<string, { readonly stamp: string; readonly value: Value | UnreadableRecord | undefined }>();

  constructor(private readonly records: Records<Value>) {}

  async refresh(): Promise<void> {
    const listed = [];
    for (let after: string | undefined = ''; after !== undefined;) {
      const { entries, next } = await this.records.page(after || undefined, keysPerRequest + 1);
      listed.push(...entries);
      after = next;
    }
    const copies = await mapLimited(listed, readsAtOnce, async ({ id, stamp }) => {
      const known = this.#copies.get(id);
      const isSame = known?.stamp === stamp && stamp !== '';
      if (isSame) return [id, known] as const;
      // A read that fails must not hide the other hosts. This one may then seem silent, and its watch looks for itself.
      const copy = await this.records
        .get(id)
        .catch(asUnreadable)
        .then(
          (value) => ({ stamp, value }),
          () => ({ stamp: '', value: known?.value }),
        );
      return [id, copy] as const;
    });
    this.#copies = new Map(copies);
  }

  get survey(): Survey<Value> {
    const survey: Survey<Value> = { readable: new Map(), unreadable: new Map() };
    for (const [id, { value }] of this.#copies) {
      if (value instanceof UnreadableRecord) survey.unreadable.set(id, value);
      else if (value !== undefined) survey.readable.set(id, value);
    }
    return survey;
  }
}

/** Reads each report once as it comes, for the whole cluster. Two surveyors at once only cost twice as much. */
export class FleetSurveyor {
  readonly #reports: Mirror<HostReport>;
  readonly #standings: Mirror<HostStanding>;
  /** When each host's present beat was first seen, on this process's own clock. */
  #beats = new Map<string, { readonly beat: number; readonly seenAt: number }>();
  #lookedAt = 0;
  #publishedUrls: string | undefined;

  constructor(private readonly fleet: Fleet) {
    this.#reports = new Mirror(fleet.reports);
    this.#standings = new Mirror(fleet.standings);
  }

  /** An outage of the store is never held against a host: after one, all silences begin anew. */
  async look(readsStandings: boolean): Promise<FleetView> {
    const startedAt = performance.now();
    try {
      await Promise.all([this.#reports.refresh(), readsStandings && this.#standings.refresh()]);
    } catch (error) {
      this.#beats.clear();
      throw error;
    }
    const view = viewOfRecords(this.#reports.survey, this.#standings.survey);
    const seenAt = performance.now();
    const beats = view.hosts.map(({ hostId, beat }) => {
      const known = this.#beats.get(hostId);
      return [hostId, known?.beat === beat ? known : { beat, seenAt }] as const;
    });
    this.#beats = new Map(beats);
    this.#lookedAt = startedAt;
    return view;
  }

  /** Nothing unless the last look found that it had not reported for that long. */
  silenceOf(hostId: string, leastMs: number): Silence | undefined {
    const known = this.#beats.get(hostId);
    if (!known || this.#lookedAt - known.seenAt < leastMs) return undefined;
    return { beat: known.beat, quietMs: Math.floor(performance.now() - known.seenAt) };
  }

  /** Readers go back to the hosts' own records if no other digest follows within `lastsMs`. */
  async publish({ hosts, unreadable }: FleetView, lastsMs: number): Promise<void> {
    const { digests, addresses } = this.fleet;
    const isLarge = hosts.length >= hostsForDigest;
    const urls = isLarge ? hosts.map(({ url }) => url) : [];
    if (isLarge) {
      await digests.put('all', {
        staleAt: Date.now() + lastsMs,
        hosts: hosts.map((host) => ({
          ...host,
          cache: { ...host.cache, snapshotIds: host.cache.snapshotIds.slice(-snapshotsInDigest) },
        })),
        unreadable: [...unreadable].map(([hostId, { key, isNewer }]) => [hostId, { key, isNewer }]),
      });
    }
    if (urls.join() === this.#publishedUrls) return;
    await (isLarge ? addresses.put('all', urls) : Promise.all([addresses.delete('all'), digests.delete('all')]));
    this.#publishedUrls = urls.join();
  }
}
