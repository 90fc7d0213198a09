import type { FastifyReply } from 'fastify';
import { ignore } from '../domain/async.js';
import { hasType } from '../domain/errors.js';
import { retries } from '../domain/process/metrics.js';
import type { SandboxInput, SandboxRecord } from '../domain/sandbox/sandbox.js';
import { whenCallerLeaves } from './callers.js';
import type { Services } from './services.js';
import { writeWaitMs } from './temporal/workflow-client.js';

/** What a create still gets, however long it has waited for its turn. */
const leastMs = { forRoom: 1000, forAnswer: 5000 };
/** Each waits 10 s for Temporal. */
const cancelAttempts = 360;

async function abandon({ workflows }: Services, sandboxId: string): Promise<void> {
  for (let attempt = 0; attempt < cancelAttempts; attempt++) {
    try {
      return await workflows.cancel(sandboxId);
    } catch (error) {
      if (!hasType(error, 'Unavailable')) return;
      retries.inc({ work: 'abandonCreate', cause: 'Unavailable' });
    }
  }
}

/** How long a create that has waited its turn may still wait for room. Nothing means as long as usual. */
function queueTimeLeft(queueMs: number, waitedMs: number): number | undefined {
  if (waitedMs <= leastMs.forRoom) return undefined;
  const floorMs = Math.min(queueMs, leastMs.forRoom);
  return Math.max(queueMs - waitedMs, floorMs);
}

/** Without an Idempotency-Key, only the answer tells anyone of the sandbox, so one that goes unanswered is killed. */
export async function startSandbox(
  services: Services,
  reply: FastifyReply,
  input: SandboxInput,
): Promise<SandboxRecord> {
  const { creates, workflows, hints } = services;
  const { sandboxId, machine, fingerprint } = input.spec;
  const { queueMs, timeScale } = input.pacing;
  const isKeyed = fingerprint !== undefined;
  const callerLeft = whenCallerLeaves(reply);

  // A repeat needs no room.
  const earlier = isKeyed && creates.isBusy(machine) ? await workflows.describe(sandboxId).catch(ignore) : undefined;
  if (earlier?.workflow === 'open' || earlier?.record?.status.placement) return workflows.create(input);

  const start = async (waitedMs: number): Promise<SandboxRecord> => {
    const waitMs = Math.max(writeWaitMs * timeScale - waitedMs, leastMs.forAnswer);
    const firstQueueMs = queueTimeLeft(queueMs, waitedMs);
    const admitted = { ...input, firstQueueMs, hinted: input.onlyOn ? undefined : hints.beforeCreate(input) };
    if (isKeyed) return workflows.create(admitted, waitMs);

    const giveUp = (): void => void abandon(services, sandboxId);
    callerLeft.addEventListener('abort', giveUp);
    try {
      return await workflows.create({ ...admitted, startWithinMs: waitMs }, waitMs);
    } catch (error) {
      // After any other failure the workflow has ended by itself.
      if (hasType(error, 'OutcomeUnknown', 'Unavailable', 'Internal', 'Busy')) giveUp();
      throw error;
    } finally {
      // The first cancellation may have come before the workflow did.
      if (callerLeft.aborted) giveUp();
    }
  };
  // The queue would take one host's refusal for a full fleet, and turn others away.
  return input.onlyOn ? start(0) : creates.run(machine, callerLeft, start);
}
