import { SharedWork } from '../../domain/async.js';
import { limits } from '../../domain/limits.js';
import type { SandboxRecord } from '../../domain/sandbox/sandbox.js';
import { hasEnded } from '../../domain/sandbox/states.js';
import type { SandboxWorkflows } from '../temporal/sandbox-workflows.js';
import type { WorkflowClient } from '../temporal/workflow-client.js';
import { type RecentRecords, visibilityLagMs } from './recent-records.js';

/** Temporal limits the rate of visibility queries. */
const minRefreshGapMs = 100;
const readWaitMs = 55_000;
const isOpen = "ExecutionStatus = 'Running'";

/** The ids of all sandboxes, while there are few enough, for api/signers.ts. It reads only what has changed since it last did. */
export class SandboxRoll {
  /** With some that have ended. */
  #ids = new Set<string>();
  #isTooMany = false;
  #refreshedAt = 0;
  #changedSince = 0;
  readonly #reading = new SharedWork<void>();

  constructor(
    private readonly client: WorkflowClient,
    private readonly workflows: SandboxWorkflows,
    private readonly recent: RecentRecords,
  ) {}

  /** Without asking Temporal. While there is room it has those that ended lately, whose URLs then get "not found". */
  known(): string[] {
    const idsOf = (records: SandboxRecord[]): string[] => records.map(({ spec }) => spec.sandboxId);
    const records = this.recent.seenWithin();
    const ended = records.filter(({ status }) => hasEnded(status.state));
    const ids = [...idsOf(records.filter((record) => !hasEnded(record.status.state))), ...this.#ids, ...idsOf(ended)];
    return [...new Set(ids)].slice(0, limits.sandboxesForUnnamedUrls);
  }

  /** Nothing if there are too many. */
  async live(): Promise<string[] | undefined> {
    if (Date.now() - this.#refreshedAt > minRefreshGapMs) await this.#reading.run('', () => this.#refresh());
    return this.#isTooMany ? undefined : [...this.#ids];
  }

  async #refresh(): Promise<void> {
    const startedAt = Date.now();
    const count = await this.client.count(`WorkflowType = 'sandbox' AND ${isOpen}`, readWaitMs);
    this.#isTooMany = count > limits.sandboxesForUnnamedUrls;
    if (this.#isTooMany || this.#ids.size > 2 * count) {
      this.#ids = new Set();
      this.#changedSince = 0;
    }
    if (!this.#isTooMany) {
      const changed = `${isOpen} AND CoppiceUpdatedAt > '${new Date(this.#changedSince).toISOString()}'`;
      for (const { spec } of await this.workflows.search(changed, readWaitMs)) this.#ids.add(spec.sandboxId);
      this.#changedSince = startedAt - visibilityLagMs;
    }
    this.#refreshedAt = startedAt;
  }
}
