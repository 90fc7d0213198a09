/** A host that is lost takes with it the checkpoints that it had not uploaded, and those need not be the newest. */
import { isCancellation, patched } from '@temporalio/workflow';
import { hasType } from '../../domain/errors.js';
import type { SnapshotRef } from '../../domain/fleet/machine.js';
import { rlControl } from '../shared/activity-options.js';
import { Hosts } from '../shared/host-calls.js';
import type { Episode } from './episode.js';

export const forgetsLostCheckpoints = ({ ledger }: Episode): boolean =>
  Boolean(ledger.state.options.checkpointEvery) && patched('forget-lost-checkpoints');

/** Takes off the list what neither the store nor its host has. In doubt one stays, as the first always does. */
export async function forgetLostCheckpoints({ ledger, owner }: Episode): Promise<void> {
  const { checkpoints } = ledger.state;
  const snapshots = checkpoints.slice(1).map(({ snapshot }) => snapshot);
  const unsavedIds = await rlControl.findUnsaved(snapshots.map(({ snapshotId }) => snapshotId)).catch(noneKnown);
  const unsaved = snapshots.filter(({ snapshotId }) => unsavedIds.includes(snapshotId));

  const hosts = new Hosts(owner.plan.pacing.timeScale);
  const lost: SnapshotRef[] = [];
  for (const hostId of new Set(unsaved.map((snapshot) => snapshot.hostId))) {
    const there = unsaved.filter((snapshot) => snapshot.hostId === hostId);
    const isHostLost = await hosts.isLost({ hostId });
    const areGone = await Promise.all(there.map(async (snapshot) => isHostLost || isGone(hosts, snapshot)));
    lost.push(...there.filter((_, at) => areGone[at]));
  }
  ledger.change({ checkpoints: checkpoints.filter(({ snapshot }) => !lost.includes(snapshot)) });
}

function noneKnown(error: unknown): string[] {
  if (isCancellation(error)) throw error;
  return [];
}

async function isGone(hosts: Hosts, { snapshotId, hostId }: SnapshotRef): Promise<boolean> {
  try {
    await hosts.call({ hostId }, 'Find a checkpoint', (host) => host.awaitSnapshot({ snapshotId, level: 'held' }));
    return false;
  } catch (error) {
    if (isCancellation(error)) throw error;
    return hasType(error, 'SnapshotLost', 'HostLost');
  }
}
