import { z } from 'zod';
import { type SnapshotRef, snapshotRefSchema } from '../../domain/fleet/machine.js';
import type { ObjectStore } from '../stores/object-store.js';
import { Records } from '../stores/records.js';

const checkpointSchema = z.object({
  epoch: z.int(),
  snapshot: snapshotRefSchema.optional(),
  claimed: z.boolean().optional(),
  /** Of a fork's child, which has a checkpoint before it has a workflow, and may never get one. */
  parentId: z.string().optional(),
});
export type CheckpointRecord = z.infer<typeof checkpointSchema>;

/** Each sandbox's newest durable snapshot. */
export class Checkpoints {
  readonly records: Records<CheckpointRecord>;

  constructor(store: ObjectStore) {
    this.records = new Records(store, 'checkpoints/', checkpointSchema);
  }

  /** Ignored if a later epoch has written or claimed the record, or this one has written a newer snapshot. */
  async commit(sandboxId: string, epoch: number, snapshot: SnapshotRef, parentId?: string): Promise<void> {
    await this.records.update(sandboxId, (current) => {
      const isOld =
        current?.epoch === epoch && !current.claimed && (current.snapshot?.takenAt ?? 0) >= snapshot.takenAt;
      return current && (current.epoch > epoch || isOld) ? current : { epoch, snapshot, parentId };
    });
  }

  /** Shuts out every earlier epoch, and returns what they left. */
  async claim(sandboxId: string, epoch: number): Promise<SnapshotRef | undefined> {
    const claimed = await this.records.update(sandboxId, (current) =>
      current && current.epoch >= epoch ? current : { ...current, epoch, claimed: true },
    );
    return claimed.snapshot;
  }

  async get(sandboxId: string): Promise<SnapshotRef | undefined> {
    return (await this.records.get(sandboxId))?.snapshot;
  }

  delete(sandboxId: string): Promise<void> {
    return this.records.delete(sandboxId);
  }
}
