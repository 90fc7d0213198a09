import { existsSync, readFileSync, rmSync } from 'node:fs';
import { setTimeout as sleep } from 'node:timers/promises';
import { backoffMs, deferred, SharedWork } from '../../domain/async.js';
import { problemOf } from '../../domain/errors.js';
import type { HostReport } from '../../domain/fleet/fleet.js';
import { stateOfHost } from '../../domain/fleet/states.js';
import { sha256 } from '../../domain/keys.js';
import type { Logger } from '../../domain/process/log.js';
import { retries } from '../../domain/process/metrics.js';
import type { Fleet, HostRoots } from '../../storage/catalog/fleet.js';
import type { StorageClient } from '../../storage/daemon/client.js';
import { monotonicMs } from '../../storage/daemon/protocol.js';
import { writeAtomically } from '../../storage/files.js';

const renewalsPerLease = 5;
/** The least that any setting gives, and so the least that any watch waits. */
const shortestLeaseMs = 2000;
/** So that a record of them that was damaged or deleted comes back. */
const rewriteRootsAfterMs = 60_000;

/** Temporal's side of a lease: the workflow that watches this host. */
export interface HostWatch {
  /** A grant says how long a takeover would wait, unless the watch is of an earlier release. */
  ask(generation: number): Promise<{ leaseMs?: number } | 'revoked' | 'unwatched'>;
  begin(generation: number): Promise<void>;
}

export interface LeaseParts {
  readonly hostId: string;
  readonly url: string;
  readonly leaseMs: number;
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
  readonly #granted = deferred();
  readonly #reporting = new SharedWork<void>();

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
    void this.#repeat('cannot renew the lease through the store', this.#askStore.bind(this));
    void this.#repeat('cannot renew the lease through Temporal', this.#askTemporal.bind(this));
    await this.#granted.promise;
  }

  announce(): void {
    void this.#repeat('cannot report to the store', this.report.bind(this));
  }

  #complain(what: string, restMs: number): (error: unknown) => Promise<void> {
    return (error) => {
      const { type, message } = problemOf(error);
      this.parts.log.warn({ cause: message }, what);
      retries.inc({ work: 'lease', cause: type });
      return sleep(restMs);
    };
  }

  async #repeat(failure: string, work: () => Promise<void>): Promise<never> {
    for (let failures = 0; ;) {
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
    const last = (await fleet.read()).find((host) => host.hostId === hostId);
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
    this.#untilMs = Math.max(this.#untilMs, askedAt + this.#grantMs);
    await this.parts.storage.call('renewLease', this.#untilMs);
    if (this.isValid) this.#granted.resolve();
  }

  async #askStore(): Promise<void> {
    const askedAt = monotonicMs();
    const { revokedGeneration } = await this.parts.fleet.standing(this.parts.hostId);
    if (revokedGeneration >= this.#generation) this.parts.onRevoked();
    this.#storeGrantedAt = askedAt;
    await this.#grant(askedAt);
  }

  async #askTemporal(): Promise<void> {
    const askedAt = monotonicMs();
    const answer = await this.parts.watch.ask(this.#generation);
    if (answer === 'revoked') this.parts.onRevoked();
    else if (answer !== 'unwatched') {
      this.#noteWatched(answer.leaseMs ?? this.#watchedMs);
      await this.#grant(askedAt);
    }
    // Temporal may have forgotten a revocation, so only the store's word allows a new watch.
    else if (askedAt - this.#storeGrantedAt < this.parts.leaseMs) {
      this.#noteWatched(this.#grantMs);
      await this.parts.watch.begin(this.#generation);
    }
  }

  report(): Promise<void> {
    return this.#reporting.run('', async () => {
      const roots = await this.parts.roots();
      const digest = sha256(JSON.stringify(roots));
      // Before the report, which the collector takes as proof that the roots are current.
      if (digest !== this.#storedRoots.digest || monotonicMs() - this.#storedRoots.at > rewriteRootsAfterMs) {
        this.#storedRoots = { digest: '', at: 0 };
        await this.parts.fleet.roots.put(this.parts.hostId, roots);
        this.#storedRoots = { digest, at: monotonicMs() };
      }
      await this.#putReport(this.#generation);
    });
  }

  async #putReport(generation: number): Promise<void> {
    const { fleet, hostId, url, leaseMs, describe } = this.parts;
    const facts = { hostId, url, leaseMs, generation, beat: ++this.#beat, reportedAt: Date.now() };
    await fleet.reports.put(hostId, { ...(await describe()), ...facts });
  }
}
