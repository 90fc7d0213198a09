/** The workflows of episodes and rollouts, from outside. */
import { WorkflowExecutionAlreadyStartedError, WorkflowNotFoundError } from '@temporalio/client';
import type { FastifyRequest } from 'fastify';
import { CoppiceError } from '../../domain/errors.js';
import { randomId } from '../../domain/keys.js';
import { idSchema } from '../../domain/fleet/machine.js';
import type { Idempotency } from '../../domain/sandbox/sandbox.js';
import { controlQueue, workflowTaskMs } from '../../domain/temporal/names.js';
import { paramOf } from '../requests.js';
import type { Services } from '../services.js';
import { callTemporal, metClosedWorkflow } from '../temporal/calls.js';

export const promptMs = 20_000;

export const notFound = (what: 'Episode' | 'Rollout', id: string): CoppiceError =>
  new CoppiceError('NotFound', `${what} ${id} was not found`);

export function idOf(request: FastifyRequest, what: 'Episode' | 'Rollout'): string {
  const id = paramOf(request, 'id');
  if (!idSchema.safeParse(id).success) throw notFound(what, id);
  return id;
}

export async function describe({ temporal, config }: Services, workflowId: string) {
  try {
    const call = () => temporal.workflow.getHandle(workflowId).describe();
    const { memo = {}, status, closeTime } = await callTemporal(temporal, promptMs * config.timeScale, 'read', call);
    const isOpen = status.name === 'RUNNING' || status.name === 'CONTINUED_AS_NEW';
    return { memo, isOpen, status: status.name.toLowerCase(), closedAt: closeTime?.toISOString() ?? null };
  } catch (error) {
    if (error instanceof WorkflowNotFoundError) return undefined;
    throw error;
  }
}

interface Start {
  readonly type: 'episode' | 'rollout';
  readonly workflowId: string;
  readonly input: object;
  readonly summary: string;
  readonly memo?: object;
  readonly idempotency: Idempotency | undefined;
  /** A workflow that had this id, and failed, does not count. */
  readonly replacesFailed?: boolean;
}

/** A repeat with the same key starts nothing. */
export async function start(
  services: Services,
  { type, workflowId, input, summary, memo, idempotency, replacesFailed }: Start,
): Promise<void> {
  const { temporal, config } = services;
  const fingerprint = idempotency?.fingerprint ?? null;
  const options = {
    workflowId,
    taskQueue: controlQueue,
    staticSummary: summary,
    memo: { ...memo, fingerprint },
    workflowTaskTimeout: workflowTaskMs(config.timeScale),
    workflowIdReusePolicy: replacesFailed ? 'ALLOW_DUPLICATE_FAILED_ONLY' : 'REJECT_DUPLICATE',
  } as const;
  try {
    await callTemporal(temporal, promptMs * config.timeScale, 'write', () =>
      temporal.workflow.start(type, { ...options, args: [input] }),
    );
  } catch (error) {
    if (!(error instanceof WorkflowExecutionAlreadyStartedError)) throw error;
    if ((await describe(services, workflowId))?.memo.fingerprint === fingerprint) return;
    throw new CoppiceError('IdempotencyMismatch', 'This Idempotency-Key was used with a different request');
  }
}

/** Gives nothing if the workflow has closed or never was. */
export async function update(
  { temporal, config }: Services,
  workflowId: string,
  name: string,
  request: object,
  { waitMs = promptMs * config.timeScale, updateId = randomId() } = {},
): Promise<{ result: unknown } | undefined> {
  const call = () =>
    temporal.workflow.getHandle(workflowId).executeUpdate<unknown, [object]>(name, { args: [request], updateId });
  try {
    return { result: await callTemporal(temporal, waitMs, 'write', call) };
  } catch (error) {
    if (metClosedWorkflow(error)) return undefined;
    throw error;
  }
}
