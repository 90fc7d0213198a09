/** Takes a sandbox off its host, with its processes. A drain (workflows/fleet/drain.ts) or an administrator asks for it. */
import { CancellationScope, patched } from '@temporalio/workflow';
import type { MoveRequest } from '../../domain/sandbox/sandbox.js';
import { capture } from './capture.js';
import { Unrecoverable } from './recovery.js';
import type { Sandbox } from './sandbox.js';
import { checkpointInTurn } from './snapshots.js';

export async function move(sandbox: Sandbox, request: MoveRequest): Promise<undefined> {
  await sandbox.operate(() => moveInTurn(sandbox, request));
}

async function moveInTurn(sandbox: Sandbox, { operationId, hostId: fromHostId, to }: MoveRequest): Promise<void> {
  const { ledger, placer, recovery } = sandbox;
  const { placement, status } = ledger;
  if (placement.hostId !== fromHostId) return;
  // A paused sandbox has only its checkpoint there.
  if (status.state === 'paused' && status.checkpoint) return placer.awaitDurable(status.checkpoint);

  // Most of the data is uploaded while the sandbox still runs, so it stands still only for the rest.
  await placer.awaitDurable(await checkpointInTurn(sandbox, operationId));
  await capture(sandbox, { operationId, summary: 'Pause to move', stopsTo: 'move' });
  try {
    await recovery.restore(to && patched('named-host') ? { only: to } : { avoid: fromHostId });
  } catch (error) {
    if (error instanceof Unrecoverable || CancellationScope.current().consideredCancelled) throw error;
    ledger.apply('failToMove');
    await recovery.restore({ only: placement });
    throw error;
  }
}
