import {
  type Client,
  TerminatedFailure,
  WithStartWorkflowOperation,
  type Workflow,
  WorkflowExecutionAlreadyStartedError,
  type WorkflowExecutionDescription,
  type WorkflowExecutionInfo,
  WorkflowFailedError,
  WorkflowNotFoundError,
  type WorkflowStartOptions,
} from '@temporalio/client';
import { randomId } from '../../domain/keys.js';
import { type CallKind, callTemporal, metClosedWorkflow } from './calls.js';

/** Just under the 60 s after which E2B's clients give up. */
export const writeWaitMs = 55_000;

/** Wrapped, since an update's answer may itself be undefined. */
export interface Answered<Answer> {
  readonly answer: Answer;
}

export const isOpen = ({ status }: Pick<WorkflowExecutionInfo, 'status'>): boolean =>
  status.name === 'RUNNING' || status.name === 'CONTINUED_AS_NEW';

async function unlessAbsent<Value>(call: Promise<Value>): Promise<Value | undefined> {
  try {
    return await call;
  } catch (error) {
    if (error instanceof WorkflowNotFoundError) return undefined;
    throw error;
  }
}

/** Workflows of any type, from outside. Each call is repeated until Temporal answers it, for at most `waitMs`. */
export class WorkflowClient {
  constructor(private readonly client: Client) {}

  #handle(workflowId: string, runId?: string) {
    return this.client.workflow.getHandle(workflowId, runId);
  }

  /** Gives false if its id is taken. */
  async start<Type extends Workflow>(
    type: string,
    options: WorkflowStartOptions<Type>,
    waitMs: number,
    kind: CallKind = 'write',
  ): Promise<boolean> {
    try {
      await callTemporal(this.client, waitMs, kind, () => this.client.workflow.start<Type>(type, options));
      return true;
    } catch (error) {
      if (error instanceof WorkflowExecutionAlreadyStartedError) return false;
      throw error;
    }
  }

  /** Starts a workflow or joins the one that runs, and gives its answer to an update that has no argument. */
  startWithUpdate<Answer>(type: string, options: WorkflowStartOptions, name: string, waitMs: number): Promise<Answer> {
    const updateId = randomId();
    return callTemporal(this.client, waitMs, 'write', () =>
      this.client.workflow.executeUpdateWithStart<Workflow, Answer, []>(name, {
        updateId,
        startWorkflowOperation: new WithStartWorkflowOperation(type, {
          ...options,
          workflowIdConflictPolicy: 'USE_EXISTING',
        }),
      }),
    );
  }

  /** Gives nothing if the workflow has closed or never was. Calls with the same `updateId` are one update. */
  async update<Answer>(
    workflowId: string,
    name: string,
    request: unknown,
    waitMs: number,
    updateId = randomId(),
    /** A second argument, which a workflow of an earlier release overlooks. */
    wishes?: object,
  ): Promise<Answered<Answer> | undefined> {
    const args: [unknown, ...unknown[]] = wishes ? [request, wishes] : [request];
    const call = () => this.#handle(workflowId).executeUpdate<Answer, typeof args>(name, { args, updateId });
    try {
      return { answer: await callTemporal(this.client, waitMs, 'write', call) };
    } catch (error) {
      if (metClosedWorkflow(error)) return undefined;
      throw error;
    }
  }

  /** Does nothing if the workflow has closed or never was. */
  async signal(workflowId: string, name: string, value: unknown, waitMs: number): Promise<void> {
    await unlessAbsent(callTemporal(this.client, waitMs, 'read', () => this.#handle(workflowId).signal(name, value)));
  }

  /** Does nothing if the workflow has closed or never was. */
  async cancel(workflowId: string, waitMs: number, kind: CallKind = 'write'): Promise<void> {
    await unlessAbsent(callTemporal(this.client, waitMs, kind, () => this.#handle(workflowId).cancel()));
  }

  /** Current, and needs no worker. Gives nothing if Temporal has no such workflow. */
  describe(workflowId: string, waitMs: number): Promise<WorkflowExecutionDescription | undefined> {
    return unlessAbsent(callTemporal(this.client, waitMs, 'read', () => this.#handle(workflowId).describe()));
  }

  /** Needs a worker. Gives nothing if Temporal has no such workflow. */
  query<Answer>(workflowId: string, name: string, waitMs: number): Promise<Answer | undefined> {
    return unlessAbsent(callTemporal(this.client, waitMs, 'read', () => this.#handle(workflowId).query<Answer>(name)));
  }

  /** From visibility, which lags a little. Keeps only what `pick` makes of each, since there may be very many. */
  list<Item>(query: string, waitMs: number, pick: (info: WorkflowExecutionInfo) => Item | undefined): Promise<Item[]> {
    return callTemporal(this.client, waitMs, 'read', async () => {
      const items: Item[] = [];
      for await (const info of this.client.workflow.list({ query })) {
        const item = pick(info);
        if (item !== undefined) items.push(item);
      }
      return items;
    });
  }

  /** Up to `limit` of them, in one request, and in whatever order the server has. */
  listSome(query: string, limit: number, waitMs: number): Promise<WorkflowExecutionInfo[]> {
    return callTemporal(this.client, waitMs, 'read', async () => {
      const infos: WorkflowExecutionInfo[] = [];
      for await (const info of this.client.workflow.list({ query, pageSize: limit })) {
        if (infos.push(info) === limit) break;
      }
      return infos;
    });
  }

  async count(query: string, waitMs: number): Promise<number> {
    return (await callTemporal(this.client, waitMs, 'read', () => this.client.workflow.count(query))).count;
  }

  /** The workers that have asked for that queue's workflow tasks in the last few minutes. */
  async countPollers(queue: string, waitMs: number): Promise<number> {
    const { workflowService, options } = this.client;
    const request = { namespace: options.namespace, taskQueue: { name: queue } };
    const { pollers } = await callTemporal(this.client, waitMs, 'read', () =>
      workflowService.describeTaskQueue(request),
    );
    return pollers.length;
  }

  /** How a run ended. */
  outcomeOf(
    workflowId: string,
    runId: string | undefined,
    waitMs: number,
  ): Promise<{ result: unknown } | { failure: Error }> {
    return callTemporal(this.client, waitMs, 'read', async () => {
      try {
        return { result: (await this.#handle(workflowId, runId).result()) as unknown };
      } catch (error) {
        if (error instanceof WorkflowFailedError) return { failure: error };
        throw error;
      }
    });
  }

  /** Throws what a closed workflow failed with, if it did. One that was terminated or deleted has nothing to say. */
  async throwFailureOf(workflowId: string, waitMs: number): Promise<void> {
    try {
      await unlessAbsent(callTemporal(this.client, waitMs, 'read', () => this.#handle(workflowId).result()));
    } catch (error) {
      const wasTerminated = error instanceof WorkflowFailedError && error.cause instanceof TerminatedFailure;
      if (!wasTerminated) throw error;
    }
  }
}
