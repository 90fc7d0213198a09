import { EventEmitter } from 'node:events';
import {
  type Client,
  WithStartWorkflowOperation,
  WorkflowExecutionAlreadyStartedError,
  type WorkflowExecutionInfo,
  WorkflowNotFoundError,
} from '@temporalio/client';
import { Semaphore } from 'async-mutex';
import { CoppiceError, hasType, sandboxNotFound } from '../../domain/errors.js';
import { randomId } from '../../domain/keys.js';
import { limits } from '../../domain/limits.js';
import type { AnswerOf, RequestOf, SandboxSignals, UpdateName } from '../../domain/sandbox/messages.js';
import { hasEnded, type HostLease, type SandboxInput, type SandboxRecord } from '../../domain/sandbox/sandbox.js';
import { controlQueue, sandboxWorkflowId } from '../../domain/temporal/names.js';
import { startOptionsOf } from '../../domain/sandbox/start.js';
import type { sandbox } from '../../workflows/index.js';
import { callTemporal, metClosedWorkflow, throwFailureOf } from './calls.js';

/** Just under the 60 s after which E2B's clients give up. */
export const writeWaitMs = 55_000;
const readWaitMs = 10_000;
/** A host can have any number of paused sandboxes, and reading a thousand takes a second. */
const pausedReadWaitMs = 600_000;
/** Temporal takes 10 updates at once for a workflow. The rest is left for kills. */
const updatesAtOnce = 8;

export interface Described {
  readonly workflow: 'open' | 'closed' | 'unknown';
  readonly record?: SandboxRecord;
}

function describedBy({ memo, status: { name }, closeTime }: Omit<WorkflowExecutionInfo, 'raw'>): Described {
  const isOpen = name === 'RUNNING' || name === 'CONTINUED_AS_NEW';
  const { spec, status } = (memo ?? {}) as Partial<SandboxRecord>;
  if (!spec || !status) return { workflow: isOpen ? 'open' : 'closed' };
  if (isOpen || hasEnded(status.state)) return { workflow: isOpen ? 'open' : 'closed', record: { spec, status } };
  const ending = { state: 'killed', reason: `its workflow was ${name.toLowerCase()}`, revision: Infinity } as const;
  return { workflow: 'closed', record: { spec, status: { ...status, ...ending, endAt: closeTime?.getTime() ?? 0 } } };
}

/** The sandboxes' workflows, from outside. Emits every record that it sees. */
export class SandboxWorkflows extends EventEmitter<{ record: [SandboxRecord] }> {
  readonly #queues = new Map<string, { slots: Semaphore; callers: number }>();

  constructor(
    private readonly client: Client,
    private readonly timeScale: number,
  ) {
    super();
  }

  #handle(sandboxId: string) {
    return this.client.workflow.getHandle(sandboxWorkflowId(sandboxId));
  }

  /** For an id that was made before, returns that sandbox's record. */
  async create(input: SandboxInput, waitMs = writeWaitMs * this.timeScale): Promise<SandboxRecord> {
    const { spec } = input;
    const updateId = randomId();
    try {
      const { record } = await callTemporal(this.client, waitMs, 'write', () =>
        this.client.workflow.executeUpdateWithStart<typeof sandbox, AnswerOf<'started'>, []>('started', {
          updateId,
          startWorkflowOperation: new WithStartWorkflowOperation<typeof sandbox>('sandbox', {
            ...startOptionsOf(input),
            taskQueue: controlQueue,
            workflowIdConflictPolicy: 'USE_EXISTING',
            workflowIdReusePolicy: 'ALLOW_DUPLICATE_FAILED_ONLY',
          }),
        }),
      );
      this.emit('record', record);
      return record;
    } catch (error) {
      const isRepeat = error instanceof WorkflowExecutionAlreadyStartedError;
      if (!isRepeat && !metClosedWorkflow(error)) throw error;
      const { record } = await this.describe(spec.sandboxId);
      if (!record) throw error;
      if (isRepeat || record.status.placement) return record;
      throw new CoppiceError('WrongState', `Sandbox ${spec.sandboxId} did not start: ${record.status.reason ?? ''}`);
    }
  }

  async update<Name extends UpdateName>(
    sandboxId: string,
    name: Name,
    request: RequestOf<Name>,
    waitMs = writeWaitMs * this.timeScale,
    updateId = randomId(),
  ): Promise<AnswerOf<Name>> {
    const deadline = Date.now() + waitMs;
    const options = { args: [request] as [RequestOf<Name>], updateId };
    const send = (): Promise<AnswerOf<Name>> => {
      if (Date.now() >= deadline) throw new CoppiceError('Busy', `Earlier calls on sandbox ${sandboxId} took too long`);
      return callTemporal(this.client, deadline - Date.now(), 'write', () =>
        this.#handle(sandboxId).executeUpdate<AnswerOf<Name>, [RequestOf<Name>]>(name, options),
      );
    };
    try {
      const answer = await (name === 'kill' ? send() : this.#inQueue(sandboxId, send));
      this.emit('record', answer.record);
      return answer;
    } catch (error) {
      if (!metClosedWorkflow(error)) throw error;
      throw sandboxNotFound(sandboxId, (await this.describe(sandboxId)).record?.status.reason);
    }
  }

  /** For a sandbox that a workflow started. However often this is called, Temporal has one update in flight. */
  async awaitStart(sandboxId: string): Promise<SandboxRecord> {
    try {
      return (await this.update(sandboxId, 'started', undefined, undefined, 'started')).record;
    } catch (error) {
      // A start that failed before anyone waited for it left its cause as the workflow's result.
      if (hasType(error, 'SandboxNotFound')) {
        await throwFailureOf(this.client, sandboxWorkflowId(sandboxId), readWaitMs);
      }
      throw error;
    }
  }

  /** Of a workflow of any type. */
  async isOpen(workflowId: string): Promise<boolean> {
    try {
      const call = () => this.client.workflow.getHandle(workflowId).describe();
      return (
        describedBy(await callTemporal(this.client, readWaitMs * this.timeScale, 'read', call)).workflow === 'open'
      );
    } catch (error) {
      if (error instanceof WorkflowNotFoundError) return false;
      throw error;
    }
  }

  async #inQueue<Value>(sandboxId: string, work: () => Promise<Value>): Promise<Value> {
    const queue = this.#queues.get(sandboxId) ?? { slots: new Semaphore(updatesAtOnce), callers: 0 };
    if (queue.callers >= limits.queuedCallsPerSandbox) {
      throw new CoppiceError('Busy', `At most ${limits.queuedCallsPerSandbox} calls may wait for one sandbox`);
    }
    this.#queues.set(sandboxId, queue);
    queue.callers++;
    try {
      return await queue.slots.runExclusive(work);
    } finally {
      if (--queue.callers === 0) this.#queues.delete(sandboxId);
    }
  }

  /** Current, and needs no worker. */
  async describe(sandboxId: string, waitMs = readWaitMs): Promise<Described> {
    try {
      const call = () => this.#handle(sandboxId).describe();
      const described = describedBy(await callTemporal(this.client, waitMs * this.timeScale, 'read', call));
      if (described.record) this.emit('record', described.record);
      return described;
    } catch (error) {
      if (error instanceof WorkflowNotFoundError) return { workflow: 'unknown' };
      throw error;
    }
  }

  /** From visibility, which lags a little. `condition` must hold no text of a user's. */
  search(condition: string, waitMs = readWaitMs): Promise<SandboxRecord[]> {
    return callTemporal(this.client, waitMs * this.timeScale, 'read', async () => {
      const records: SandboxRecord[] = [];
      const query = `WorkflowType = 'sandbox' AND ExecutionStatus != 'ContinuedAsNew' AND (${condition})`;
      for await (const info of this.client.workflow.list({ query })) {
        const { record } = describedBy(info);
        // One that never started is nobody's concern.
        if (record?.status.placement) records.push(record);
      }
      return records;
    });
  }

  async sandboxesOn(hostId: string, which: 'awake' | 'paused' | 'all'): Promise<SandboxRecord[]> {
    const state = { awake: " AND CoppiceState != 'paused'", paused: " AND CoppiceState = 'paused'", all: '' }[which];
    const condition = `CoppiceHost = '${hostId}' AND ExecutionStatus = 'Running'${state}`;
    const records = await this.search(condition, which === 'awake' ? readWaitMs : pausedReadWaitMs);
    return records.filter(({ status }) => !hasEnded(status.state));
  }

  async #tellIfOpen(call: () => Promise<unknown>): Promise<void> {
    try {
      await callTemporal(this.client, readWaitMs * this.timeScale, 'read', call);
    } catch (error) {
      if (!(error instanceof WorkflowNotFoundError)) throw error;
    }
  }

  #signal<Name extends keyof SandboxSignals>(sandboxId: string, name: Name, value: SandboxSignals[Name]) {
    return this.#tellIfOpen(() => this.#handle(sandboxId).signal(name, value));
  }

  cancel(sandboxId: string): Promise<void> {
    return this.#tellIfOpen(() => this.#handle(sandboxId).cancel());
  }

  reportMissing(sandboxId: string): Promise<void> {
    return this.#signal(sandboxId, 'vmMissing', undefined);
  }

  tellHostLost(sandboxId: string, lease: HostLease): Promise<void> {
    return this.#signal(sandboxId, 'hostLost', lease);
  }

  async move(sandboxId: string, hostId: string): Promise<void> {
    try {
      await this.update(sandboxId, 'move', { operationId: randomId(), hostId }, 10 * writeWaitMs * this.timeScale);
    } catch (error) {
      if (!hasType(error, 'SandboxNotFound')) throw error;
    }
  }
}
