/**
 * A fork.
 *
 * 1. The API sends the update `fork`, which waits for its turn. A call that repeats a recent one's Idempotency-Key
 *    gets that one's result, and forks nothing (`once` in ledger.ts says how recent).
 * 2. The children's ids are made from the call's, so a retry on the host starts no more of them.
 * 3. The host stops the source and makes a snapshot of it (host/snapshots/capture-vm.ts), unless it has done so on the
 *    API's hint (host/sandboxes/hints.ts). From that snapshot it starts a VM for each child that it has room for. The
 *    source runs on, in a new VMM if much was dirty. If that fails, the source is `recovering`, from this same snapshot.
 * 4. Each child that did not fail gets a `sandbox` workflow, which outlives this one. A child with a VM is born
 *    `running`. One that had no room has "spilled": it is born `starting`, and finds a host by itself.
 * 5. The API's call is answered in the workflow task that orders those starts, unless a child has spilled, so they
 *    happen beside the children's first commands (api/births.ts). The turn lasts until they have.
 * 6. The snapshot is written to disk and uploaded in the background. Only a child that spills to another host waits for
 *    that, and the API answers its caller once every spilled child has started or failed.
 */
import { CancellationScope, patched, startChild } from '@temporalio/workflow';
import { deferred } from '../../domain/async.js';
import { CoppiceError, hasType } from '../../domain/errors.js';
import { limits } from '../../domain/limits.js';
import type { CaptureOutcome } from '../../domain/sandbox/host-calls.js';
import {
  childIdsOf,
  type ForkedChild,
  type ForkRequest,
  type ForkResult,
  recordOfChild,
  type SandboxInput,
} from '../../domain/sandbox/sandbox.js';
import { childInputOf, startOptionsOf } from '../../domain/sandbox/start.js';
import { ignoreIfAlreadyStarted, outlivesParent } from '../shared/children.js';
import { timeoutOfRequest } from '../shared/requests.js';
import { capture } from './capture.js';
import type { Sandbox } from './sandbox.js';

/** One workflow task may carry 4 MiB, and each child's input can be 100 KiB. */
const perTask = { leastChildren: 20, bytes: 3 << 20 };
const maxChildErrorLength = 400;

export function fork(sandbox: Sandbox, request: ForkRequest): Promise<ForkResult> {
  const answersEarlyOn = request.answersEarlyOn && patched('early-fork-answer') ? request.answersEarlyOn : undefined;
  const early = deferred<ForkResult>();
  const turn = sandbox.operate(() => {
    const timeoutMs = timeoutOfRequest(request);
    const { count } = request;
    if (!Number.isInteger(count) || count < 1 || count > limits.forkCount) {
      throw new CoppiceError('BadRequest', `count must be from 1 to ${limits.forkCount}`);
    }
    return sandbox.ledger.once(request, () =>
      forkInTurn(sandbox, { ...request, timeoutMs, answersEarlyOn }, early.resolve),
    );
  });
  return answersEarlyOn === undefined ? turn : Promise.race([early.promise, turn]);
}

async function forkInTurn(
  sandbox: Sandbox,
  { operationId, count, timeoutMs, answersEarlyOn }: ForkRequest,
  answer: (result: ForkResult) => void,
): Promise<ForkResult> {
  sandbox.requireRunning();
  const childIds = childIdsOf(operationId, count);
  const { placement } = sandbox.ledger;
  const { quota } = sandbox;

  sandbox.unbornIds = childIds;
  let outcome: CaptureOutcome;
  try {
    if (quota.applies) await quota.take(childIds);
    outcome = await capture(sandbox, { operationId, summary: `Fork ${count}`, childIds });
  } catch (error) {
    // Some children may have started before the source was lost.
    if (hasType(error, 'VmLost')) await sandbox.hosts.remove(placement.hostId, childIds);
    if (quota.applies) await quota.giveBack(childIds);
    // If a kill has cut this short, it removes them.
    if (!CancellationScope.current().consideredCancelled) sandbox.unbornIds = [];
    throw error;
  }
  sandbox.unbornIds = [];

  const children = outcome.children.map(withShortError);
  const failedIds = children.flatMap((child) => (child.outcome === 'failed' ? child.sandboxId : []));
  if (failedIds.length > 0 && quota.applies) await quota.giveBack(failedIds);
  const result = { snapshot: outcome.snapshot, placement, bornAt: Date.now(), children };
  const answersEarly = answersEarlyOn === placement.hostId && children.every((child) => child.outcome !== 'spilled');
  const onOrdered = (): void => {
    if (!answersEarly) return;
    sandbox.isStartingChildren = true;
    answer(result);
  };
  try {
    await CancellationScope.nonCancellable(() => startChildWorkflows(sandbox, result, timeoutMs, onOrdered));
  } finally {
    sandbox.isStartingChildren = false;
  }
  return result;
}

function withShortError(child: ForkedChild): ForkedChild {
  if (child.outcome !== 'failed') return child;
  return { ...child, problem: { ...child.problem, message: child.problem.message.slice(0, maxChildErrorLength) } };
}

/** All of them, unless their metadata or environment is large. */
function childrenPerTask(inputs: readonly SandboxInput[]): number {
  if (inputs.length <= perTask.leastChildren || !patched('children-by-size')) return perTask.leastChildren;
  // Siblings differ only in their ids. The options hold the input and the memo.
  const bytes = new TextEncoder().encode(JSON.stringify(inputs.slice(0, 1).map(startOptionsOf))).length;
  return Math.max(perTask.leastChildren, Math.floor(perTask.bytes / bytes));
}

async function startChildWorkflows(
  { ledger }: Sandbox,
  result: ForkResult,
  timeoutMs: number,
  onOrdered: () => void,
): Promise<void> {
  const inputs = result.children
    .filter((child) => child.outcome !== 'failed')
    .map((child) => childInputOf(ledger.input, recordOfChild(ledger.record, result, child, timeoutMs), timeoutMs));
  const atOnce = childrenPerTask(inputs);
  while (inputs.length > 0) {
    const starts = inputs
      .splice(0, atOnce)
      .map((input) =>
        startChild('sandbox', { ...startOptionsOf(input), ...outlivesParent }).catch(ignoreIfAlreadyStarted),
      );
    if (inputs.length === 0) onOrdered();
    await Promise.all(starts);
  }
}
