import { EventEmitter } from 'node:events';
import { setTimeout as sleep } from 'node:timers/promises';
import { type Client, WorkflowExecutionAlreadyStartedError, type WorkflowExecutionInfo } from '@temporalio/client';
import { Semaphore } from 'async-mutex';
import { backoffMs, mapLimited } from '../../domain/async.js';
import { CoppiceError, hasType, sandboxNotFound } from '../../domain/errors.js';
import { randomId } from '../../domain/keys.js';
import { limits } from '../../domain/limits.js';
import type { EpisodeView } from '../../domain/rl/episode.js';
import {
  type AnswerOf,
  interruptSignalOf,
  type RequestOf,
  type SandboxSignals,
  type UpdateName,
} from '../../domain/sandbox/messages.js';
import type { Enrolment, HostLease, SandboxInput, SandboxRecord } from '../../domain/sandbox/sandbox.js';
import { hasEnded } from '../../domain/sandbox/states.js';
import type { Team } from '../../domain/teams/names.js';
import {
  controlQueue,
  episodeWorkflowId,
  openEpisodesQuery,
  sandboxWorkflowId,
  windowPrefix,
} from '../../domain/temporal/names.js';
import { startOptionsOf } from '../../domain/sandbox/start.js';
import { labelOfVersion, teamCondition, unindexedCondition } from '../../domain/sandbox/visibility.js';
import { isTaggedChild } from '../births.js';
import { metClosedWorkflow } from './calls.js';
import { isOpen, WorkflowClient, writeWaitMs } from './workflow-client.js';

const readWaitMs = 10_000;
/** A host can have any number of paused sandboxes, and reading a thousand takes a second. */
const pausedReadWaitMs = 600_000;
/** Temporal takes 10 updates at once for a workflow. The rest is left for kills. */
const updatesAtOnce = 8;

const openConditions = {
  awake: "ExecutionStatus = 'Running' AND CoppiceState != 'paused'",
  paused: "ExecutionStatus = 'Running' AND CoppiceState = 'paused'",
  all: "ExecutionStatus = 'Running'",
};
type Which = keyof typeof openConditions;

export interface Described {
  readonly workflow: 'open' | 'closed' | 'unknown';
  readonly record?: SandboxRecord;
}

export function describedBy(info: Omit<WorkflowExecutionInfo, 'raw'>): Described {
  const workflow = isOpen(info) ? 'open' : 'closed';
  const { spec, status } = (info.memo ?? {}) as Partial<SandboxRecord>;
  if (!spec || !status) return { workflow };
  if (workflow === 'open' || hasEnded(status.state)) return { workflow, record: { spec, status } };
  // It was closed from outside, and could not record its own end.
  const ending = {
    state: 'killed',
    reason: `its workflow was ${info.status.name.toLowerCase()}`,
    revision: Infinity,
    endAt: info.closeTime?.getTime() ?? 0,
  } as const;
  return { workflow, record: { spec, status: { ...status, ...ending } } };
}

/** The sandboxes' workflows, from outside. Emits every record that it sees. */
export class SandboxWorkflows extends EventEmitter<{ record: [SandboxRecord] }> {
  readonly #queues = new Map<string, { slots: Semaphore; callers: number }>();
  readonly #client: WorkflowClient;

  constructor(
    temporal: Client,
    private readonly timeScale: number,
    /** For those who are given the ids of a fork's children (api/births.ts). */
    private readonly findParent?: (sandboxId: string) => Promise<string | undefined>,
  ) {
    super();
    this.#client = new WorkflowClient(temporal);
  }

  /** For an id that was made before, returns that sandbox's record. */
  async create(input: SandboxInput, waitMs = writeWaitMs * this.timeScale): Promise<SandboxRecord> {
    const { spec } = input;
    const options = {
      ...startOptionsOf(input),
      taskQueue: controlQueue,
      workflowIdReusePolicy: 'ALLOW_DUPLICATE_FAILED_ONLY',
    } as const;
    try {
      const { record } = await this.#client.startWithUpdate<AnswerOf<'started'>>('sandbox', options, 'started', waitMs);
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
    updateId?: string,
  ): Promise<AnswerOf<Name>> {
    const deadline = Date.now() + waitMs;
    const send = () => {
      const leftMs = deadline - Date.now();
      if (leftMs <= 0) throw new CoppiceError('Busy', `Earlier calls on sandbox ${sandboxId} took too long`);
      return this.#client.update<AnswerOf<Name>>(sandboxWorkflowId(sandboxId), name, request, leftMs, updateId);
    };
    const sendInTurn = () => (name === 'kill' ? send() : this.#inQueue(sandboxId, send));
    let answered = await sendInTurn();
    if (!answered) {
      const { workflow, record } = await this.describe(sandboxId);
      // It has only just been born.
      if (workflow === 'open') answered = await sendInTurn();
      if (!answered) throw sandboxNotFound(sandboxId, record?.status.reason);
    }
    this.emit('record', answered.answer.record);
    return answered.answer;
  }

  /** For a sandbox that a workflow started. However often this is called, Temporal has one update in flight. */
  async awaitStart(sandboxId: string): Promise<SandboxRecord> {
    try {
      return (await this.update(sandboxId, 'started', undefined, undefined, 'started')).record;
    } catch (error) {
      // A start that failed before anyone waited for it left its cause as the workflow's result.
      if (hasType(error, 'SandboxNotFound')) {
        await this.#client.throwFailureOf(sandboxWorkflowId(sandboxId), readWaitMs);
      }
      throw error;
    }
  }

  /** Of a workflow of any type. */
  async isOpen(workflowId: string): Promise<boolean> {
    const described = await this.#client.describe(workflowId, readWaitMs * this.timeScale);
    return described !== undefined && isOpen(described);
  }

  /** Of a workflow of any type. */
  query(workflowId: string, name: string): Promise<unknown> {
    return this.#client.query(workflowId, name, readWaitMs * this.timeScale);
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
      queue.callers--;
      if (queue.callers === 0) this.#queues.delete(sandboxId);
    }
  }

  /** Current, and needs no worker. Waits for a fork's child whose workflow is about to start. */
  async describe(sandboxId: string, waitMs = readWaitMs): Promise<Described> {
    const deadline = Date.now() + waitMs * this.timeScale;
    for (let attempt = 0; ; attempt++) {
      const described = await this.#describeNow(sandboxId, waitMs);
      if (described.workflow !== 'unknown' || !this.findParent || !isTaggedChild(sandboxId)) return described;
      // Asked again, because a parent starts its children before it closes.
      if (!(await this.#mayBeBorn(sandboxId))) return this.#describeNow(sandboxId, waitMs);
      if (Date.now() > deadline) {
        throw new CoppiceError('Unavailable', `Sandbox ${sandboxId} has no workflow yet, or its host does not answer`);
      }
      await sleep(backoffMs(attempt, 5, 200));
    }
  }

  /** True while that cannot be known. */
  async #mayBeBorn(sandboxId: string): Promise<boolean> {
    try {
      const parentId = await this.findParent?.(sandboxId);
      return parentId !== undefined && (await this.isOpen(sandboxWorkflowId(parentId)));
    } catch {
      return true;
    }
  }

  async #describeNow(sandboxId: string, waitMs: number): Promise<Described> {
    const info = await this.#client.describe(sandboxWorkflowId(sandboxId), waitMs * this.timeScale);
    if (!info) return { workflow: 'unknown' };
    const described = describedBy(info);
    if (described.record) this.emit('record', described.record);
    return described;
  }

  /** From visibility, which lags a little. `condition` must hold no text of a user's. */
  search(condition: string, waitMs = readWaitMs): Promise<SandboxRecord[]> {
    const query = `WorkflowType = 'sandbox' AND ExecutionStatus != 'ContinuedAsNew' AND (${condition})`;
    return this.#client.list(query, waitMs * this.timeScale, (info) => {
      const { record } = describedBy(info);
      // One that never started is nobody's concern.
      return record?.status.placement ? record : undefined;
    });
  }

  async #searchOpen(condition: string, which: Which, waitMs: number): Promise<SandboxRecord[]> {
    const records = await this.search(`${condition} AND ${openConditions[which]}`, waitMs);
    return records.filter(({ status }) => !hasEnded(status.state));
  }

  sandboxesOn(hostId: string, which: Which): Promise<SandboxRecord[]> {
    return this.#searchOpen(`CoppiceHost = '${hostId}'`, which, which === 'awake' ? readWaitMs : pausedReadWaitMs);
  }

  sandboxesOf(team: Team, which: Which): Promise<SandboxRecord[]> {
    return this.#searchOpen(teamCondition(team), which, pausedReadWaitMs);
  }

  #count(condition: string): Promise<number> {
    return this.#client.count(`WorkflowType = 'sandbox' AND ${condition}`, readWaitMs * this.timeScale);
  }

  countPaused(team: Team): Promise<number> {
    return this.#count(`${teamCondition(team)} AND ${openConditions.paused}`);
  }

  /** By any open sandbox. */
  async isMounted(volumeVersion: string): Promise<boolean> {
    return (await this.#count(`CoppiceLabels = '${labelOfVersion(volumeVersion)}' AND ${openConditions.all}`)) > 0;
  }

  #signal<Name extends keyof SandboxSignals>(sandboxId: string, name: Name, value: SandboxSignals[Name]) {
    return this.#client.signal(sandboxWorkflowId(sandboxId), name, value, readWaitMs * this.timeScale);
  }

  cancel(sandboxId: string): Promise<void> {
    return this.#client.cancel(sandboxWorkflowId(sandboxId), readWaitMs * this.timeScale, 'read');
  }

  reportMissing(sandboxId: string): Promise<void> {
    return this.#signal(sandboxId, 'vmMissing', undefined);
  }

  enrol(sandboxId: string, enrolment: Enrolment): Promise<void> {
    return this.#signal(sandboxId, 'enrol', enrolment);
  }

  tellHostLost(sandboxId: string, lease: HostLease): Promise<void> {
    return this.#signal(sandboxId, 'hostLost', lease);
  }

  async interruptCaller({ spec: { sandboxId, keeperId, callerId = keeperId }, status }: SandboxRecord): Promise<void> {
    if (callerId === undefined || !status.placement) return;
    await this.#client.signal(
      callerId,
      interruptSignalOf(sandboxId),
      status.placement.hostId,
      readWaitMs * this.timeScale,
    );
  }

  /** Asks those that an earlier release started to set the search attributes that lists need. */
  async indexOld(): Promise<void> {
    const old = await this.search(unindexedCondition, pausedReadWaitMs);
    await mapLimited(old, 8, ({ spec }) => this.#signal(spec.sandboxId, 'index', undefined));
  }

  /** The open episodes that a caller has branched from another. */
  openBranches(): Promise<{ parentId: string; episodeId: string }[]> {
    return this.#client.list(openEpisodesQuery, pausedReadWaitMs, ({ memo }) => {
      const view = memo?.view as EpisodeView | undefined;
      if (!view?.parent || view.rolloutId !== null) return undefined;
      return { parentId: view.parent.episodeId, episodeId: view.episodeId };
    });
  }

  /** Whether a window or an episode of the rollout is open. It may lag. */
  async hasOpenChildren(rolloutId: string): Promise<boolean> {
    const prefixes = [windowPrefix(rolloutId), episodeWorkflowId(`${rolloutId}g`)];
    const ids = prefixes.map((prefix) => `WorkflowId STARTS_WITH '${prefix}'`).join(' OR ');
    return (await this.#client.count(`ExecutionStatus = 'Running' AND (${ids})`, readWaitMs * this.timeScale)) > 0;
  }

  async move(sandboxId: string, hostId: string): Promise<void> {
    try {
      await this.update(sandboxId, 'move', { operationId: randomId(), hostId }, 10 * writeWaitMs * this.timeScale);
    } catch (error) {
      if (!hasType(error, 'SandboxNotFound')) throw error;
    }
  }
}
