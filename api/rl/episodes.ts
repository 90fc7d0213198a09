import { setTimeout as sleep } from 'node:timers/promises';
import type { z } from 'zod';
import { ignore, mapLimited } from '../../domain/async.js';
import { CoppiceError, hasType, problemOf } from '../../domain/errors.js';
import type { Keys } from '../../domain/keys.js';
import { actionOf, resultOf } from '../../domain/rl/actions.js';
import type { stepRequestSchema } from '../../domain/rl/decision.js';
import type { EpisodeView, Grade, resetSchema, StepResult } from '../../domain/rl/episode.js';
import { isKept } from '../../domain/rl/keeping.js';
import type { EpisodeRecord, EpisodeUpdates, StepWishes } from '../../domain/rl/messages.js';
import { finalAgentError, withFinalGrade } from '../../domain/rl/outcomes.js';
import { sealedPolicy } from '../../domain/rl/policy.js';
import { subtaskIndexOf } from '../../domain/rl/subtasks.js';
import type { Idempotency } from '../../domain/sandbox/sandbox.js';
import { requireContacts } from '../../domain/teams/contacts.js';
import { ownerMemo, type Team } from '../../domain/teams/names.js';
import type { Catalog } from '../../storage/catalog/catalog.js';
import { pathOf } from '../../storage/rl/rl-catalog.js';
import { needsOf } from '../../storage/rl/task-builds.js';
import type { Owned } from '../access/owners.js';
import { type RlDescription, RlWorkflows } from '../temporal/rl-workflows.js';
import { type WorkflowClient, writeWaitMs } from '../temporal/workflow-client.js';
import { notFound } from './ids.js';
import { taskIdsOf } from './inline-tasks.js';

/** Set-ups, steps and verifiers have deadlines of their own, and a call lasts as long as they do. */
const waitMs = 24 * 3600_000;
const pollMs = 250;
const stepActivities = new Set(['wakeSandbox', 'runStep']);

type Reset = z.output<typeof resetSchema>;
type StepRequest = z.output<typeof stepRequestSchema>;
type CurrentRecord = EpisodeRecord & { isStepping?: boolean };

interface Memo {
  /** Set at its start, unless it is the default team's. */
  readonly team: string;
  readonly view: EpisodeView;
  readonly lasting: Omit<EpisodeRecord, 'view'>;
  /** Only an earlier release sets it. */
  readonly stepping: true;
}

/** It failed before it had a sandbox, so whoever asked for it was refused. */
function neverStarted({ status, memo: { view } }: RlDescription<Memo>): boolean {
  return status === 'failed' && (!view || (view.generation === 0 && view.sandboxId === null));
}

/** Episodes, from outside: their workflows while Temporal has them, and the store afterwards. */
export class Episodes {
  readonly #workflows: RlWorkflows<EpisodeUpdates, Memo>;

  constructor(
    client: WorkflowClient,
    private readonly catalog: Catalog,
    private readonly timeScale: number,
  ) {
    this.#workflows = new RlWorkflows(client, 'episode', timeScale);
  }

  /** A workflow that was terminated, or is of an earlier release, gave its episode no outcome. */
  async read(episodeId: string): Promise<CurrentRecord> {
    const record = await this.#find(episodeId);
    const view = withFinalGrade(record.view);
    return { ...record, view: view.keptUntil === undefined || isKept(view) ? view : { ...view, checkpoints: [] } };
  }

  async ownerOf(episodeId: string): Promise<Owned | undefined> {
    const { team, view } = (await this.#workflows.describe(episodeId))?.memo ?? {};
    if (team !== undefined) return { team };
    return view ?? (await this.catalog.rl.episodes.getIfReadable(episodeId))?.view;
  }

  async #find(episodeId: string): Promise<CurrentRecord> {
    const described = await this.#workflows.describe(episodeId);
    const { view, lasting, stepping } = described?.memo ?? {};
    // Only the store knows whether one that was kept has been regraded.
    if (described && view && lasting && view.keptUntil === undefined) {
      // Temporal remembers one that has been removed for a while. One that failed may never have been stored.
      if (!described.isOpen && view.state === 'closed' && (await this.catalog.rl.episodes.isMissing(episodeId))) {
        throw notFound('Episode', episodeId);
      }
      if (described.isOpen || view.endedAt !== null) {
        const isStepping = stepping ?? described.activities.some((name) => stepActivities.has(name));
        return { ...lasting, view, isStepping: described.isOpen && isStepping };
      }
      return {
        ...lasting,
        view: { ...view, state: 'failed', reason: `Its workflow was ${described.status}`, endedAt: described.closedAt },
      };
    }
    const stored = await this.catalog.rl.episodes.get(episodeId);
    if (!stored) throw notFound('Episode', episodeId);
    return stored;
  }

  async send<Name extends keyof EpisodeUpdates>(
    episodeId: string,
    name: Name,
    request: EpisodeUpdates[Name]['request'],
  ): Promise<EpisodeUpdates[Name]['result']> {
    const wishes: StepWishes | undefined = name === 'step' ? { byReference: true } : undefined;
    const options = { waitMs, updateId: name === 'started' ? name : undefined, wishes };
    const answered = await this.#workflows.update(episodeId, name, request, options);
    if (answered) return answered.answer;
    const { view } = await this.read(episodeId);
    const blamed = finalAgentError(view);
    if (blamed && name === 'grade') return blamed;
    const reason = blamed?.error ?? view.reason;
    throw new CoppiceError('WrongState', `Episode ${episodeId} has ended${reason ? `: ${reason}` : ''}`);
  }

  /** Gives the task's id. Its workflow checks the templates too, but a refusal here leaves no workflow behind. */
  async #requireTask({ task, policy }: Reset, keys: Keys, team: Team): Promise<string | undefined> {
    const { rl, templates, teams } = this.catalog;
    requireContacts(await teams.get(team), { policy });
    const needs = typeof task === 'string' ? needsOf(await rl.tasks.getOwn(task, team)) : [];
    for (const { template } of needs) await templates.resolve(template, team);
    return (await taskIdsOf([task], this.catalog, keys, team))[0];
  }

  /** A call that is refused does not use its key up. */
  async open(
    episodeId: string,
    reset: Reset,
    keys: Keys,
    team: Team,
    idempotency: Idempotency | undefined,
  ): Promise<void> {
    const earlier = idempotency && (await this.#workflows.describe(episodeId));
    const replacesFailed = earlier !== undefined && neverStarted(earlier);
    // A repeat starts nothing, and only has its key checked.
    const task = !earlier || replacesFailed ? await this.#requireTask(reset, keys, team) : earlier.memo.view?.taskId;
    const input = { ...reset, task, policy: reset.policy && sealedPolicy(reset.policy, keys) };
    await this.#workflows.start(episodeId, {
      input,
      summary: 'Episode',
      memo: ownerMemo(team),
      idempotency,
      replacesFailed,
    });
  }

  async started(episodeId: string): Promise<EpisodeUpdates['started']['result']> {
    try {
      return await this.send(episodeId, 'started', undefined);
    } catch (error) {
      // One that failed before anyone waited for it left its cause as the workflow's result.
      if (hasType(error, 'WrongState', 'NotFound')) await this.#workflows.throwFailureOf(episodeId);
      // One that follows a policy may have ended by itself.
      const view = hasType(error, 'WrongState') ? (await this.read(episodeId)).view : undefined;
      if (view?.policy === undefined) throw error;
      return { ...view, instruction: await this.instructionOf(episodeId) };
    }
  }

  async instructionOf(episodeId: string): Promise<string> {
    const { view, briefingId } = await this.read(episodeId);
    return this.catalog.rl.instructionOf(view.taskId, subtaskIndexOf(view), briefingId);
  }

  /** While it is open and `mayWait` holds, waits for its end. */
  async viewAtEnd(episodeId: string, mayWait: () => boolean): Promise<EpisodeView> {
    for (;;) {
      const { view } = await this.read(episodeId);
      if (view.endedAt !== null || !mayWait()) return view;
      await sleep(pollMs);
    }
  }

  /** Temporal takes only ten updates at once, which a client that repeats a long step would use up. */
  async #awaitStepInProgress(episodeId: string, hasCallerLeft: () => boolean): Promise<void> {
    while ((await this.read(episodeId)).isStepping) {
      if (hasCallerLeft()) throw new CoppiceError('BadRequest', 'The caller has gone');
      await sleep(pollMs);
    }
  }

  async step(episodeId: string, request: StepRequest, hasCallerLeft: () => boolean): Promise<StepResult> {
    const { rl } = this.catalog;
    const { index, generation, timeoutSeconds, ...decision } = request;
    await this.#awaitStepInProgress(episodeId, hasCallerLeft);
    const source = await rl.sourceOf(actionOf(decision, index));
    const isStored = 'actionId' in source;
    const action = isStored ? source : decision;
    try {
      const { turnId, ...result } = await this.send(episodeId, 'step', {
        index,
        generation,
        timeoutSeconds,
        ...action,
      });
      if (turnId !== undefined) return resultOf(await rl.steps.getById(turnId), index);
      // A long command comes back from Temporal cut.
      if (!isStored || result.command === decision.command) return result;
      return resultOf(await rl.steps.get(pathOf(await this.read(episodeId)), index), index);
    } catch (error) {
      if (isStored && hasType(error, 'BadRequest', 'WrongPosition', 'WrongState')) {
        await rl.scratch.delete(source.actionId).catch(ignore);
      }
      throw error;
    }
  }

  /** An episode that its agent has ended answers with its last grade, and so does a worker of an earlier release. */
  async grade(episodeId: string, request: EpisodeUpdates['grade']['request']): Promise<Grade> {
    const grade = await this.send(episodeId, 'grade', request);
    if (grade.step === (request.step ?? grade.step)) return grade;
    throw new CoppiceError('WrongState', `Episode ${episodeId} can be graded only at step ${grade.step}`);
  }

  /** Each branch starts or fails on its own, and its state says which. */
  awaitBranches(branchIds: readonly string[]): Promise<EpisodeView[]> {
    return mapLimited(branchIds, 16, async (branchId): Promise<EpisodeView> => {
      try {
        return await this.started(branchId);
      } catch (error) {
        const { view } = await this.read(branchId);
        return view.endedAt === null ? { ...view, state: 'failed', reason: problemOf(error).message } : view;
      }
    });
  }

  async close(episodeId: string): Promise<void> {
    await this.#workflows.update(episodeId, 'close', undefined, { waitMs: writeWaitMs * this.timeScale });
  }

  /** Waits a while for its workflow to close, in whatever way. */
  async awaitEnd(episodeId: string): Promise<void> {
    await this.#workflows.throwFailureOf(episodeId).catch(ignore);
  }
}
