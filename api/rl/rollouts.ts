import { setTimeout as sleep } from 'node:timers/promises';
import { ignore, mapLimited } from '../../domain/async.js';
import { CoppiceError, hasType, messageOf } from '../../domain/errors.js';
import { randomId } from '../../domain/keys.js';
import { rlLimits } from '../../domain/rl/limits.js';
import { isRolloutOver } from '../../domain/rl/rollout-states.js';
import type { GroupUnderWay, RolloutUpdateName } from '../../domain/rl/rollout-messages.js';
import { firstRolloutView, withEveryCounter } from '../../domain/rl/rollout-view.js';
import type { ResultsPage, RolloutPlan, RolloutView } from '../../domain/rl/rollout.js';
import type { Idempotency } from '../../domain/sandbox/sandbox.js';
import { requireContacts } from '../../domain/teams/contacts.js';
import { rolloutWorkflowId } from '../../domain/temporal/names.js';
import type { Catalog } from '../../storage/catalog/catalog.js';
import type { Owned } from '../access/owners.js';
import { RlWorkflows } from '../temporal/rl-workflows.js';
import type { WorkflowClient } from '../temporal/workflow-client.js';
import { notFound } from './ids.js';

const resultsPerPage = 1000;
const pollMs = 250;
const queryMs = 5000;

type RolloutUpdates = Record<RolloutUpdateName, { request: { weightsVersion?: string }; result: undefined }>;

/** Rollouts, from outside: their workflows while Temporal has them, and the store afterwards. */
export class Rollouts {
  readonly #workflows: RlWorkflows<RolloutUpdates, { view: RolloutView }>;

  constructor(
    private readonly client: WorkflowClient,
    private readonly catalog: Catalog,
    private readonly timeScale: number,
  ) {
    this.#workflows = new RlWorkflows(client, 'rollout', timeScale);
  }

  async read(rolloutId: string): Promise<RolloutView> {
    const described = await this.#workflows.describe(rolloutId);
    const shown = described?.memo.view;
    const view = shown ? withEveryCounter(shown) : await this.catalog.rl.rollouts.get(rolloutId);
    if (!view) throw notFound('Rollout', rolloutId);
    if (described?.isOpen) return view;
    // Temporal remembers one that has been removed for a while.
    if (shown?.endedAt && (await this.catalog.rl.rollouts.isMissing(rolloutId))) throw notFound('Rollout', rolloutId);
    // Only the store knows whether it has been regraded.
    const stored = shown?.keep === undefined ? undefined : await this.catalog.rl.rollouts.getIfReadable(rolloutId);
    if (stored?.regradedAt !== undefined) return stored;
    if (isRolloutOver(view.state)) return view;
    return {
      ...view,
      state: 'failed',
      error: `Its workflow was ${described?.status ?? 'lost'}`,
      endedAt: described?.closedAt ?? null,
    };
  }

  async ownerOf(rolloutId: string): Promise<Owned | undefined> {
    return (await this.#workflows.describe(rolloutId))?.memo.view ?? this.catalog.rl.rollouts.getIfReadable(rolloutId);
  }

  /** Nothing while no control worker answers, or only one of an earlier release. */
  async underWay(rolloutId: string): Promise<GroupUnderWay[]> {
    const own = await this.#workflows.query<GroupUnderWay[]>(rolloutId, 'underWay').catch(ignore);
    if (own?.length !== 0) return own ?? [];
    const windowIds = (await this.#workflows.query<string[]>(rolloutId, 'windows').catch(ignore)) ?? [];
    const ask = (id: string) =>
      this.client.query<GroupUnderWay[]>(id, 'underWay', queryMs * this.timeScale).catch(ignore);
    return (await mapLimited(windowIds, 8, ask)).flatMap((groups) => groups ?? []);
  }

  async start(plan: RolloutPlan, idempotency: Idempotency | undefined): Promise<RolloutView> {
    requireContacts(await this.catalog.teams.get(plan.team), plan);
    const rolloutId = idempotency?.key ?? randomId();
    const view = firstRolloutView(rolloutId, plan);
    const summary = `${plan.tasks.length} task(s) × ${plan.groupSize}`;
    // So many tasks do not fit in a history.
    const isLong = plan.tasks.length > rlLimits.perWorkflow.tasks;
    const input = isLong ? { planId: await this.catalog.rl.scratch.put(Buffer.from(JSON.stringify(plan))) } : plan;
    const isNew = await this.#workflows.start(rolloutId, { input, summary, memo: { view }, idempotency });
    // It may have been removed since, and must not come back.
    if (!isNew && !(await this.#workflows.describe(rolloutId))?.isOpen) return this.read(rolloutId);
    // It runs now, so no failure may be answered as a refusal. Its workflow records it too, a little later.
    await this.catalog.rl.rollouts.update(rolloutId, (current) => current ?? view).catch(ignore);
    return this.read(rolloutId).catch(() => view);
  }

  /** Waits a while for its workflow to close, in whatever way. */
  async awaitClose(rolloutId: string): Promise<void> {
    await this.client.outcomeOf(rolloutWorkflowId(rolloutId), undefined, queryMs * this.timeScale);
  }

  async send(
    rolloutId: string,
    name: RolloutUpdateName,
    request: { weightsVersion?: string } = {},
  ): Promise<RolloutView> {
    await this.#workflows.update(rolloutId, name, request);
    const view = await this.read(rolloutId);
    if (name === 'cancel' || view.state === 'running' || view.state === 'paused') return view;
    throw new CoppiceError('WrongState', `Rollout ${rolloutId} is ${view.state}`);
  }

  /** The finished groups from `cursor` on. While there are none and `mayWait` holds, it waits for one. */
  async results(rolloutId: string, cursor: number, mayWait: () => boolean): Promise<ResultsPage> {
    let view = await this.read(rolloutId);
    while (view.progress.groupsFinished <= cursor && !isRolloutOver(view.state) && mayWait()) {
      await sleep(pollMs);
      view = await this.read(rolloutId);
    }
    const { groupsFinished } = view.progress;
    if (cursor > groupsFinished) {
      throw new CoppiceError('BadRequest', `cursor: only ${groupsFinished} group(s) have finished`);
    }
    const count = Math.min(groupsFinished - cursor, Math.ceil(resultsPerPage / view.groupSize));
    const positions = Array.from({ length: count }, (_, at) => cursor + at);
    const groups = await mapLimited(positions, 16, (position) => this.#groupOrFault(rolloutId, position));
    const errors = groups.filter((group) => typeof group === 'string');
    return {
      results: groups.filter((group) => typeof group !== 'string').flat(),
      ...(errors.length > 0 && { errors }),
      cursor: cursor + count,
      done: isRolloutOver(view.state) && cursor + count === groupsFinished,
    };
  }

  /** One damaged group does not keep a caller from the rest. */
  async #groupOrFault(rolloutId: string, position: number) {
    try {
      const results = await this.catalog.rl.groups.get(`${rolloutId}/${position}`);
      return results ?? `Results ${position} of rollout ${rolloutId} are not in the store`;
    } catch (error) {
      if (hasType(error, 'Corrupt')) return messageOf(error);
      throw error;
    }
  }
}
