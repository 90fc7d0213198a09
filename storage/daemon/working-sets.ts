import { addon } from '../../native/addon.js';
import { runsOf } from '../page-map.js';
import type { Run } from '../page-runs.js';
import { memoryOf, rehearsedWorkingSet } from '../working-set.js';
import { memoryName } from './attachments.js';
import { diskName } from './disk-guard.js';
import type { Entry, Snapshots } from './snapshots.js';

/** After this long the kernel may have dropped the pages again. */
const readAheadLastsMs = 10_000;

/** The daemon's part in recording working sets and reading them ahead. protocol.ts says what each call does. */
export class StoredWorkingSets {
  readonly #readAheadAt = new WeakMap<Entry, number>();

  constructor(private readonly snapshots: Snapshots) {}

  observe(vmId: string, snapshotId: string): void {
    addon().observe(memoryName(snapshotId), diskName(vmId));
  }

  record(vmId: string, snapshotId: string, touched: readonly Run[]): Promise<void> {
    const entry = this.snapshots.get(snapshotId);
    const diskReads = runsOf(addon().firstReads(diskName(vmId)));
    return this.snapshots.setWorkingSet(
      entry,
      rehearsedWorkingSet(this.snapshots.read(entry).memory, touched, diskReads),
    );
  }

  takeReadAhead(snapshotId: string): number[] | undefined {
    const entry = this.snapshots.get(snapshotId);
    const { workingSet } = this.snapshots.read(entry);
    if (!workingSet) return undefined;
    if (performance.now() - (this.#readAheadAt.get(entry) ?? -Infinity) < readAheadLastsMs) return [];
    this.#readAheadAt.set(entry, performance.now());
    const runs = memoryOf(workingSet);
    addon().expectReads(memoryName(snapshotId), runs);
    return [...runs];
  }
}
