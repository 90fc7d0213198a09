/**
 * A fork.
 *
 * 1. The API sends the update `fork`, which waits for its turn. A call that repeats a recent one's Idempotency-Key
 *    gets that one's result, and forks nothing (`once` in ledger.ts says how recent).
 * 2. The children's ids are made from the call's, so a retry on the host starts no more of them.
 * 3. The host stops the source and makes a snapshot of it, as for a pause (pause.ts), usually without copying memory.
 *    From that snapshot it starts a VM for each child that it has room for, and a new one for the source, which runs on.
 *    If the source's fails, the source is `recovering`, from this same snapshot.
 * 4. Each child that did not fail gets a `sandbox` workflow, which outlives this one. A child with a VM is born
 *    `running`. One that had no room has "spilled": it is born `starting`, and finds a host by itself.
 * 5. The snapshot is written to disk and uploaded in the background. Only a child that spills to another host waits for
 *    that, and the API answers its caller once every spilled child has started or failed.
 */
import { CancellationScope, startChild } from '@temporalio/workflow';
import { CoppiceError, hasType } from '../../domain/errors.js';
import { limits } from '../../domain/limits.js';
import type { CaptureOutcome } from '../../domain/sandbox/host-calls.js';
import {
  childId,
  type ForkedChild,
  type ForkRequest,
  type ForkResult,
  recordOfChild,
} from '../../domain/sandbox/sandbox.js';
import { childInputOf, startOptionsOf } from '../../domain/sandbox/start.js';
import { ignoreIfAlreadyStarted, outlivesParent } from '../shared/children.js';
import { timeoutOfRequest } from '../shared/requests.js';
import { capture } from './capture.js';
import type { Sandbox } from './sandbox.js';

/** Each child's input can be 100 KiB, and one workflow task may carry 4 MiB. */
const childrenPerTask = 20;
const maxChildErrorLength = 400;

export function fork(sandbox: Sandbox, request: ForkRequest): Promise<ForkResult> {
  return sandbox.operate(() => {
    const timeoutMs = timeoutOfRequest(request);
    const { count } = request;
    if (!Number.isInteger(count) || count < 1 || count > limits.forkCount) {
      throw new CoppiceError('BadRequest', `count must be from 1 to ${limits.forkCount}`);
    }
    return sandbox.ledger.once(request, () => forkInTurn(sandbox, { ...request, timeoutMs }));
  });
}

async function forkInTurn(sandbox: Sandbox, { operationId, count, timeoutMs }: ForkRequest): Promise<ForkResult> {
  sandbox.requireRunning();
  const childIds = Array.from({ length: count }, (_, index) => childId(operationId, index));
  const { placement } = sandbox.ledger;

  sandbox.unbornIds = childIds;
  let outcome: CaptureOutcome;
  try {
    outcome = await capture(sandbox, { operationId, summary: `Fork ${count}`, childIds });
  } catch (error) {
    // Some children may have started before the source was lost.
    if (hasType(error, 'VmLost')) await sandbox.hosts.remove(placement.hostId, childIds);
    // If a kill has cut this short, it removes them.
    if (!CancellationScope.current().consideredCancelled) sandbox.unbornIds = [];
    throw error;
  }
  sandbox.unbornIds = [];

  const children = outcome.children.map(withShortError);
  const result = { snapshot: outcome.snapshot, placement, bornAt: Date.now(), children };
  await CancellationScope.nonCancellable(() => startChildWorkflows(sandbox, result, timeoutMs));
  return result;
}

function withShortError(child: ForkedChild): ForkedChild {
  if (child.outcome !== 'failed') return child;
  return { ...child, problem: { ...child.problem, message: child.problem.message.slice(0, maxChildErrorLength) } };
}

async function startChildWorkflows({ ledger }: Sandbox, result: ForkResult, timeoutMs: number): Promise<void> {
  const inputs = result.children
    .filter((child) => child.outcome !== 'failed')
    .map((child) => childInputOf(ledger.input, recordOfChild(ledger.record, result, child, timeoutMs), timeoutMs));
  while (inputs.length > 0) {
    const starts = inputs
      .splice(0, childrenPerTask)
      .map((input) =>
        startChild('sandbox', { ...startOptionsOf(input), ...outlivesParent }).catch(ignoreIfAlreadyStarted),
      );
    await Promise.all(starts);
  }
}
