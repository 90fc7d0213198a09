import { LRUCache } from 'lru-cache';
import type { SandboxRecord } from '../../domain/sandbox/sandbox.js';
import type { SandboxWorkflows } from '../temporal/sandbox-workflows.js';

/** Covers the lag of visibility, and clocks that differ. */
export const visibilityLagMs = 10_000;

/** The newest record of each sandbox that this replica has lately had an answer about. Visibility may not show it yet. */
export class RecentRecords {
  readonly #entries = new LRUCache<string, { record: SandboxRecord; seenAt: number }>({
    max: 4096,
    maxSize: 16 << 20,
    sizeCalculation: ({ record }) => JSON.stringify(record.spec.metadata).length + 1,
    ttl: 600_000,
  });

  constructor(workflows: SandboxWorkflows) {
    workflows.on('record', (record) => {
      if (record.status.placement) {
        this.#entries.set(record.spec.sandboxId, { record: this.newest(record), seenAt: Date.now() });
      }
    });
  }

  find(sandboxId: string): SandboxRecord | undefined {
    return this.#entries.peek(sandboxId)?.record;
  }

  /** That record, or a later one of its sandbox. */
  newest(record: SandboxRecord): SandboxRecord {
    const known = this.find(record.spec.sandboxId);
    return known && known.status.revision > record.status.revision ? known : record;
  }

  /** Includes those that have ended. */
  seenWithin(ms = Infinity): SandboxRecord[] {
    return [...this.#entries.values()].flatMap(({ record, seenAt }) => (Date.now() - seenAt < ms ? record : []));
  }
}
