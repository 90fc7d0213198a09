import { messageOf } from '../../domain/errors.js';
import type { Logger } from '../../domain/process/log.js';
import type { ForkHint, Hint } from '../../domain/sandbox/hints.js';
import type { Captures } from '../snapshots/captures.js';
import { hintedCall } from '../snapshots/hinted-snapshots.js';
import type { Loader } from '../vmm/loader.js';
import type { HintedVms } from './hinted-vms.js';
import type { Sandboxes } from './sandboxes.js';

export interface HintsParts {
  readonly sandboxes: Sandboxes;
  readonly captures: Captures;
  readonly hintedVms: HintedVms;
  readonly loader: Loader;
  readonly log: Logger;
}

/** Does ahead of a fork all that can be thrown away: it takes the snapshot, and loads the children. */
async function prepareFork(parts: HintsParts, { sandboxId, childIds }: ForkHint): Promise<void> {
  const { sandboxes, captures, hintedVms, loader } = parts;
  const source = sandboxes.find(sandboxId);
  const [firstChildId = ''] = childIds;
  const isLateOrRepeated = sandboxes.find(firstChildId) !== undefined || hintedVms.has(firstChildId);
  if (!source || isLateOrRepeated) return;
  const { machine, egress } = source.vm.tenant;
  loader.expect({ machine, egress, count: childIds.length });
  // The fork will wait for its turn, and so should find a newer snapshot. This also keeps hints from queueing.
  if (sandboxes.mutex.isBusy(sandboxId)) return;
  const { snapshotId } = (await captures.run(hintedCall(source, childIds))).snapshot;
  for (const childId of childIds) {
    hintedVms.load(childId, { snapshotId, machine, egress, learned: source.slot.learned });
  }
}

/** Acts on one of the API's hints (domain/sandbox/hints.ts). */
export function hearHint(parts: HintsParts, hint: Hint): void {
  const { sandboxId } = hint;
  if (hint.kind === 'start') {
    parts.hintedVms.load(sandboxId, { snapshotId: hint.snapshotId, machine: hint.machine, egress: hint.egress });
    return;
  }
  prepareFork(parts, hint).catch((error: unknown) => {
    parts.log.debug({ sandboxId, cause: messageOf(error) }, 'cannot act on a hint');
  });
}
