import { existsSync, readFileSync, rmSync } from 'node:fs';
import { setTimeout as sleep } from 'node:timers/promises';
import { backoffMs, deferred, SharedWork } from '../../domain/async.js';
import { problemOf } from '../../domain/errors.js';
import { goodStanding, type HostReport, type WatchSignals } from '../../domain/fleet/fleet.js';
import { stateOfHost } from '../../domain/fleet/states.js';
import { randomId, sha256 } from '../../domain/keys.js';
import type { Logger } from '../../domain/process/log.js';
import { retries } from '../../domain/process/metrics.js';
import type { Fleet, HostRoots } from '../../storage/catalog/fleet.js';
import type { StorageClient } from '../../storage/daemon/client.js';
import { monotonicMs } from '../../storage/daemon/protocol.js';
import { writeAtomically } from '../../storage/files.js';
import { asUnreadable } from '../../storage/stores/records.js';

const renewalsPerLease = 5;
/** The least that any setting gives, and so the least that any watch waits. */
const shortestLeaseMs = 2000;
/** In leases. So that a record of them that was damaged or deleted comes back. */
const rewriteRootsAfter = 8;
/** Of a lease that is renewed by report. Its watch adds as much again (workflows/fleet/lapse.ts). */
const usedShare = 0.95;
/** Of a lease. The store has missed a renewal by then, and there is still time to get one from Temporal. */
const storeIsLateAfter = 0.4;

/** Temporal's side of a lease: the workflow that watches this host. */
export interface HostWatch {
  /** A grant says how long a takeover would wait, unless the watch is of an earlier release. */
  ask(generation: number): Promise<{ leaseMs?: number; runId: string } | 'revoked' | 'unwatched'>;
  /** Resolves once it is in that run's history, which needs no worker. */
  tell(generation: number, runId: string, notice: WatchSignals['renewsThroughTemporal']): Promise<void>;
  begin(generation: number): Promise<void>;
}

export interface LeaseParts {
  readonly hostId: string;
  readonly url: string;
  readonly leaseMs: number;
  /** Lets a takeover come a lease after the last report, and not a lease after the revocation. Each renewal then needs a write. */
  readonly renewsByReport: boolean;
  readonly generationFile: string;
  readonly fleet: Fleet;
  readonly watch: HostWatch;
  readonly storage: StorageClient;
  readonly log: Logger;
  readonly describe: () => Promise<
    Omit<HostReport, 'hostId' | 'url' | 'leaseMs' | 'generation' | 'beat' | 'reportedAt'>
  >;
  readonly roots: () => Promise<HostRoots>;
  /** Must stop every VM, and not return. */
  readonly onRevoked: () => never;
}

/**
 * The right to run VMs. A takeover revokes it in Temporal and in the store and then waits out one lease, so hearing
 * "not revoked" from either is enough to go on for one more. That lease is the watch's, whatever this
 * process is set to, so the host grants itself more only after the watch has said that it would wait as long.
 */
export class Lease {
  #generation = 0;
  #beat = Date.now();
  #untilMs = 0;
  #watchedMs = shortestLeaseMs;
  #storedRoots = { digest: '', at: 0 };
  #storeGrantedAt = -Infinity;
  #acquiredAt = 0;
  #isAnnounced = false;
  #isOldReportWithdrawn = false;
  #temporal = { answeredAt: -Infinity, neededAt: -Infinity };
  /** What the watch has been told, while renewals come from Temporal. */
  #notice: { readonly token: string; readonly runId: string } | undefined;
  readonly #granted = deferred();
  readonly #reporting = new SharedWork<number>();

  constructor(private readonly parts: LeaseParts) {}

  get generation(): number {
    return this.#generation;
  }

  get isValid(): boolean {
    return monotonicMs() < this.#untilMs;
  }

  get #grantMs(): number {
    return Math.min(this.parts.leaseMs, this.#watchedMs);
  }

  /** Lets a worker that restarts while Temporal is down have its whole lease. */
  get #watchedFile(): string {
    return `${this.parts.generationFile}-lease`;
  }

  #noteWatched(leaseMs: number): void {
    if (leaseMs === this.#watchedMs) return;
    this.#watchedMs = leaseMs;
    rmSync(this.#watchedFile, { force: true });
    writeAtomically(this.#watchedFile, String(leaseMs));
  }

  /** Resolves at the first grant. Nothing is reported until `announce`. */
  async acquire(): Promise<void> {
    const { generationFile } = this.parts;
    this.#generation = existsSync(generationFile) ? Number(readFileSync(generationFile, 'utf8')) : 0;
    for (let failures = 0; !this.#generation; failures++) {
      await this.#join().catch(this.#complain('cannot join the cluster yet', backoffMs(failures, 250, 5000)));
    }
    if (existsSync(this.#watchedFile)) {
      this.#watchedMs = Number(readFileSync(this.#watchedFile, 'utf8')) || shortestLeaseMs;
    }
    this.#acquiredAt = monotonicMs();
    const reportsRenew = (): boolean => this.parts.renewsByReport && this.#isAnnounced;
    void this.#repeat('cannot renew the lease through the store', this.#renewByReading.bind(this), reportsRenew);
    void this.#repeat('cannot renew the lease through Temporal', this.#askTemporal.bind(this));
    await this.#granted.promise;
  }

  announce(): void {
    this.#isAnnounced = true;
    void this.#repeat('cannot report to the store', async () => {
      const reportedAt = await this.report();
      if (this.parts.renewsByReport) await this.#askStore(reportedAt);
    });
  }

  #complain(what: string, restMs: number): (error: unknown) => Promise<void> {
    return (error) => {
      const { type, message } = problemOf(error);
      this.parts.log.warn({ cause: message }, what);
      retries.inc({ work: 'lease', cause: type });
      return sleep(restMs);
    };
  }

  async #repeat(failure: string, work: () => Promise<void>, isOver = (): boolean => false): Promise<void> {
    for (let failures = 0; !isOver();) {
      const gapMs = this.#grantMs / renewalsPerLease;
      const next = sleep(gapMs);
      try {
        await work();
        failures = 0;
        await next;
      } catch (error) {
        await this.#complain(failure, backoffMs(failures++, 250, gapMs))(error);
      }
    }
  }

  async #join(): Promise<void> {
    const { fleet, hostId, url, generationFile } = this.parts;
    const report = await fleet.reports.getIfReadable(hostId);
    const last = report && { ...report, ...((await fleet.standings.getIfReadable(hostId)) ?? goodStanding) };
    if (last && last.url !== url && ['ready', 'draining'].includes(stateOfHost(last, Date.now()))) {
      throw new Error(`a live host at ${last.url} already has the id ${hostId}; set COPPICE_HOST_ID`);
    }
    const previous = await fleet.lastGeneration(hostId);
    // The number is taken before it is used, so that no later start can take it again.
    await fleet.decide(hostId, { revokedGeneration: previous });
    await this.#putReport(previous + 1);
    rmSync(this.#watchedFile, { force: true });
    writeAtomically(generationFile, String(previous + 1));
    this.#generation = previous + 1;
  }

  async #grant(askedAt: number): Promise<void> {
    const grantMs = Math.floor(this.#grantMs * (this.parts.renewsByReport ? usedShare : 1));
    this.#untilMs = Math.max(this.#untilMs, askedAt + grantMs);
    await this.parts.storage.call('renewLease', this.#untilMs);
    if (this.isValid) this.#granted.resolve();
  }

  async #askStore(askedAt: number): Promise<void> {
    const { revokedGeneration } = await this.parts.fleet.standing(this.parts.hostId);
    if (revokedGeneration >= this.#generation) this.parts.onRevoked();
    this.#storeGrantedAt = Math.max(this.#storeGrantedAt, askedAt);
    await this.#grant(askedAt);
  }

  /** A worker that has yet to announce itself first takes back its predecessor's word that it renews by report. */
  async #renewByReading(): Promise<void> {
    const { fleet, hostId, renewsByReport } = this.parts;
    if (renewsByReport && !this.#isAnnounced && !this.#isOldReportWithdrawn) {
      await fleet.reports
        .update(hostId, (last) =>
          last?.renewsByReport && !this.#isAnnounced ? { ...last, renewsByReport: false } : last,
        )
        .catch(asUnreadable);
      this.#isOldReportWithdrawn = true;
    }
    if (!renewsByReport || !this.#isAnnounced) await this.#askStore(monotonicMs());
  }

  /** Where the store renews by report, Temporal is asked only once in a lease, and renews only while the store does not. */
  async #askTemporal(): Promise<void> {
    const { watch, leaseMs, renewsByReport } = this.parts;
    const askedAt = monotonicMs();
    const isStoreLate = askedAt - Math.max(this.#storeGrantedAt, this.#acquiredAt) > storeIsLateAfter * this.#grantMs;
    const isNeeded = !renewsByReport || isStoreLate;
    if (!isNeeded && askedAt - this.#temporal.neededAt > this.#grantMs) await this.#endNotice();
    const isSettled = this.#watchedMs >= leaseMs && askedAt - this.#temporal.answeredAt < usedShare * leaseMs;
    if (!isNeeded && isSettled) return;

    const answer = await watch.ask(this.#generation);
    if (answer === 'revoked') this.parts.onRevoked();
    else if (answer !== 'unwatched') {
      this.#noteWatched(answer.leaseMs ?? this.#watchedMs);
      this.#temporal = { answeredAt: askedAt, neededAt: isNeeded ? askedAt : this.#temporal.neededAt };
      if (!isNeeded) return;
      if (!renewsByReport || this.#notice?.runId === answer.runId) return this.#grant(askedAt);
      // Only an answer that comes after the notice is a renewal.
      const notice = { token: randomId(), runId: answer.runId };
      await watch.tell(this.#generation, notice.runId, { token: notice.token, isOver: false });
      this.#notice = notice;
      await this.#askTemporal();
    }
    // Temporal may have forgotten a revocation, so only the store's word allows a new watch.
    else if (askedAt - this.#storeGrantedAt < leaseMs) {
      this.#noteWatched(this.#grantMs);
      await watch.begin(this.#generation);
    }
  }

  /** If this is lost, a takeover only waits longer than it had to. */
  async #endNotice(): Promise<void> {
    const notice = this.#notice;
    this.#notice = undefined;
    if (notice) await this.parts.watch.tell(this.#generation, notice.runId, { token: notice.token, isOver: true });
  }

  /** Gives the time just before the write. */
  report(): Promise<number> {
    return this.#reporting.run('', async () => {
      const roots = await this.parts.roots();
      const digest = sha256(JSON.stringify(roots));
      // Before the report, which the collector takes as proof that the roots are current.
      const isOld = monotonicMs() - this.#storedRoots.at > rewriteRootsAfter * this.parts.leaseMs;
      if (digest !== this.#storedRoots.digest || isOld) {
        this.#storedRoots = { digest: '', at: 0 };
        await this.parts.fleet.roots.put(this.parts.hostId, roots);
        this.#storedRoots = { digest, at: monotonicMs() };
      }
      return this.#putReport(this.#generation);
    });
  }

  async #putReport(generation: number): Promise<number> {
    const { fleet, hostId, url, leaseMs, describe } = this.parts;
    const facts = { hostId, url, leaseMs, generation, beat: ++this.#beat, reportedAt: Date.now() };
    const report = { ...(await describe()), ...facts, renewsByReport: this.parts.renewsByReport && this.#isAnnounced };
    const startedAt = monotonicMs();
    await fleet.reports.put(hostId, report);
    return startedAt;
  }
}
