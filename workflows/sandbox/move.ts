/** Takes a sandbox off a draining host, with its processes. workflows/fleet/drain.ts asks for it. */
import { CancellationScope } from '@temporalio/workflow';
import { capture } from './capture.js';
import { Unrecoverable } from './recovery.js';
import type { Sandbox } from './sandbox.js';
import { checkpointInTurn } from './snapshots.js';

export async function move(sandbox: Sandbox, operationId: string, fromHostId: string): Promise<undefined> {
  await sandbox.operate(() => moveInTurn(sandbox, operationId, fromHostId));
}

async function moveInTurn(sandbox: Sandbox, operationId: string, fromHostId: string): Promise<void> {
  const { ledger, placer, recovery } = sandbox;
  const { placement, status } = ledger;
  if (placement.hostId !== fromHostId) return;
  // A paused sandbox has only its checkpoint there.
  if (status.state === 'paused' && status.checkpoint) return placer.awaitDurable(status.checkpoint);

  // Most of the data is uploaded while the sandbox still runs, so it stands still only for the rest.
  await placer.awaitDurable(await checkpointInTurn(sandbox, operationId));
  await capture(sandbox, { operationId, summary: 'Pause to move', stopsTo: 'move' });
  try {
    await recovery.restore({ avoid: fromHostId });
  } catch (error) {
    if (error instanceof Unrecoverable || CancellationScope.current().consideredCancelled) throw error;
    ledger.apply('failToMove');
    await recovery.restore({ only: placement });
    throw error;
  }
}
