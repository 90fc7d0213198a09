import { ignore, SharedWork } from '../domain/async.js';
import type { SandboxRecord } from '../domain/sandbox/sandbox.js';
import { hasEnded } from '../domain/sandbox/states.js';
import type { SandboxWorkflows } from './temporal/sandbox-workflows.js';

/** Covers the lag of visibility, and clocks that differ. */
const overlapMs = 10_000;
/** Temporal limits the rate of visibility queries. */
const minRefreshGapMs = 100;
const rebuildAfterMs = 300_000;
/** Even a refresh can cover minutes of changes. */
const readWaitMs = 55_000;

const justBefore = (time: number): string => new Date(time - overlapMs).toISOString();
/** With an upper bound, because Temporal's SQL stores take an open workflow to close in the year 9999. */
const closedSince = (time: number): string => `CloseTime BETWEEN '${justBefore(time)}' AND '2200-01-01T00:00:00Z'`;

/** The newest record of each sandbox that this replica has seen: from visibility, and from its own calls at once. */
export class SandboxIndex {
  readonly #entries = new Map<string, { record: SandboxRecord; seenAt: number }>();
  readonly #reading = new SharedWork<void>();
  #refreshedAt = 0;
  #rebuiltAt = 0;
  #sweptAt = Date.now();

  constructor(private readonly workflows: SandboxWorkflows) {
    workflows.on('record', this.note.bind(this));
  }

  note(record: SandboxRecord): void {
    const known = this.find(record.spec.sandboxId);
    const isNewer = !known || record.status.revision >= known.status.revision;
    if (record.status.placement) {
      this.#entries.set(record.spec.sandboxId, { record: isNewer ? record : known, seenAt: Date.now() });
    }
    if (Date.now() - this.#sweptAt < rebuildAfterMs) return;
    this.#sweptAt = Date.now();
    for (const [id, { seenAt }] of this.#entries) {
      // A live one would have been seen by a rebuild, if anyone were listing.
      if (seenAt < Date.now() - 2 * rebuildAfterMs) this.#entries.delete(id);
    }
  }

  find(sandboxId: string): SandboxRecord | undefined {
    return this.#entries.get(sandboxId)?.record;
  }

  /** Without asking Temporal. Includes those that ended lately. */
  known(): SandboxRecord[] {
    return [...this.#entries.values()].map(({ record }) => record);
  }

  async live(): Promise<SandboxRecord[]> {
    const ageMs = Date.now() - this.#rebuiltAt;
    if (ageMs > rebuildAfterMs) {
      const rebuilding = this.#reading.run('all', () => this.#rebuild());
      // It takes a second for each thousand, so a caller waits only if the sweep could soon drop a live one.
      if (ageMs > 1.5 * rebuildAfterMs) await rebuilding;
      else rebuilding.catch(ignore);
    }
    if (Date.now() - this.#refreshedAt > minRefreshGapMs) await this.#reading.run('changed', () => this.#refresh());
    return this.known().filter(({ status }) => !hasEnded(status.state) && status.state !== 'starting');
  }

  /** Two queries, because one with OR can use no index. */
  async #read(condition: string, closedAfter: number): Promise<void> {
    const startedAt = Date.now();
    const searches = [condition, closedSince(closedAfter)].map((each) => this.workflows.search(each, readWaitMs));
    for (const record of (await Promise.all(searches)).flat()) this.note(record);
    this.#refreshedAt = Math.max(this.#refreshedAt, startedAt);
  }

  #refresh(): Promise<void> {
    return this.#read(`CoppiceUpdatedAt > '${justBefore(this.#refreshedAt)}'`, this.#refreshedAt);
  }

  async #rebuild(): Promise<void> {
    const startedAt = Date.now();
    await this.#read(`ExecutionStatus = 'Running'`, startedAt);
    this.#rebuiltAt = startedAt;
    for (const [id, { seenAt }] of this.#entries) if (seenAt < startedAt - overlapMs) this.#entries.delete(id);
  }
}
