import type { Idempotency } from '../../domain/sandbox/sandbox.js';
import { controlQueue, episodeWorkflowId, rolloutWorkflowId, workflowTaskMs } from '../../domain/temporal/names.js';
import { keyWasUsedOtherwise } from '../../domain/errors.js';
import { type Answered, isOpen, type WorkflowClient } from './workflow-client.js';

/** For a call that waits for no sandbox. */
const promptMs = 20_000;
const queryMs = 5000;
const workflowIdOf = { episode: episodeWorkflowId, rollout: rolloutWorkflowId };

/** For each update's name, what it takes and gives. */
type UpdateTable<Updates> = Record<keyof Updates, { request: unknown; result: unknown }>;

export interface RlDescription<Memo> {
  readonly memo: Partial<Memo> & { readonly fingerprint?: string | null };
  readonly isOpen: boolean;
  /** The names of those that it is waiting for. */
  readonly activities: readonly string[];
  /** Temporal's word for it, in lower case. */
  readonly status: string;
  readonly closedAt: string | null;
}

interface Start<Memo> {
  readonly input: object;
  readonly summary: string;
  readonly memo?: Partial<Memo>;
  readonly idempotency: Idempotency | undefined;
  /** A workflow that had this id, and failed, does not count. */
  readonly replacesFailed?: boolean;
}

/** The workflows of episodes, or those of rollouts, from outside. */
export class RlWorkflows<Updates extends UpdateTable<Updates>, Memo> {
  constructor(
    private readonly client: WorkflowClient,
    private readonly type: 'episode' | 'rollout',
    private readonly timeScale: number,
  ) {}

  #workflowId(id: string): string {
    return workflowIdOf[this.type](id);
  }

  /** A repeat with the same key starts nothing, and gives false. */
  async start(id: string, { input, summary, memo, idempotency, replacesFailed }: Start<Memo>): Promise<boolean> {
    const fingerprint = idempotency?.fingerprint ?? null;
    const isNew = await this.client.start(
      this.type,
      {
        workflowId: this.#workflowId(id),
        taskQueue: controlQueue,
        args: [input],
        staticSummary: summary,
        memo: { ...memo, fingerprint },
        workflowTaskTimeout: workflowTaskMs(this.timeScale),
        workflowIdReusePolicy: replacesFailed ? 'ALLOW_DUPLICATE_FAILED_ONLY' : 'REJECT_DUPLICATE',
      },
      promptMs * this.timeScale,
    );
    if (!isNew && (await this.describe(id))?.memo.fingerprint !== fingerprint) throw keyWasUsedOtherwise();
    return isNew;
  }

  async describe(id: string): Promise<RlDescription<Memo> | undefined> {
    const described = await this.client.describe(this.#workflowId(id), promptMs * this.timeScale);
    if (!described) return undefined;
    return {
      memo: (described.memo ?? {}) as RlDescription<Memo>['memo'],
      isOpen: isOpen(described),
      activities: described.raw.pendingActivities?.map(({ activityType }) => activityType?.name ?? '') ?? [],
      status: described.status.name.toLowerCase(),
      closedAt: described.closeTime?.toISOString() ?? null,
    };
  }

  /** Gives nothing if the workflow has closed or never was. */
  update<Name extends keyof Updates & string>(
    id: string,
    name: Name,
    request: Updates[Name]['request'],
    {
      waitMs = promptMs * this.timeScale,
      updateId,
      wishes,
    }: { waitMs?: number; updateId?: string; wishes?: object } = {},
  ): Promise<Answered<Updates[Name]['result']> | undefined> {
    return this.client.update(this.#workflowId(id), name, request ?? {}, waitMs, updateId, wishes);
  }

  query<Answer>(id: string, name: string): Promise<Answer | undefined> {
    return this.client.query(this.#workflowId(id), name, queryMs * this.timeScale);
  }

  throwFailureOf(id: string): Promise<void> {
    return this.client.throwFailureOf(this.#workflowId(id), promptMs);
  }
}
