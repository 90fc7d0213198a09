import { setTimeout as sleep } from 'node:timers/promises';
import { ignore, mapLimited } from '../../domain/async.js';
import { CoppiceError, hasType, messageOf } from '../../domain/errors.js';
import { randomId } from '../../domain/keys.js';
import { isRolloutOver } from '../../domain/rl/rollout-states.js';
import type { GroupUnderWay, RolloutUpdateName } from '../../domain/rl/rollout-messages.js';
import { firstRolloutView, withEveryCounter } from '../../domain/rl/rollout-view.js';
import type { ResultsPage, RolloutPlan, RolloutView } from '../../domain/rl/rollout.js';
import type { Idempotency } from '../../domain/sandbox/sandbox.js';
import type { Catalog } from '../../storage/catalog/catalog.js';
import { RlWorkflows } from '../temporal/rl-workflows.js';
import type { WorkflowClient } from '../temporal/workflow-client.js';
import { notFound } from './ids.js';

const resultsPerPage = 1000;
const pollMs = 250;

type RolloutUpdates = Record<RolloutUpdateName, { request: { weightsVersion?: string }; result: undefined }>;

/** Rollouts, from outside: their workflows while Temporal has them, and the store afterwards. */
export class Rollouts {
  readonly #workflows: RlWorkflows<RolloutUpdates, { view: RolloutView }>;

  constructor(
    client: WorkflowClient,
    private readonly catalog: Catalog,
    timeScale: number,
  ) {
    this.#workflows = new RlWorkflows(client, 'rollout', timeScale);
  }

  async read(rolloutId: string): Promise<RolloutView> {
    const described = await this.#workflows.describe(rolloutId);
    const shown = described?.memo.view;
    const view = shown ? withEveryCounter(shown) : await this.catalog.rl.rollouts.get(rolloutId);
    if (!view) throw notFound('Rollout', rolloutId);
    if (described?.isOpen) return view;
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

  /** Nothing while no control worker answers, or only one of an earlier release. */
  async underWay(rolloutId: string): Promise<GroupUnderWay[]> {
    return (await this.#workflows.query<GroupUnderWay[]>(rolloutId, 'underWay').catch(ignore)) ?? [];
  }

  async start(plan: RolloutPlan, idempotency: Idempotency | undefined): Promise<RolloutView> {
    const rolloutId = idempotency?.key ?? randomId();
    const view = firstRolloutView(rolloutId, plan);
    const summary = `${plan.tasks.length} task(s) × ${plan.groupSize}`;
    await this.#workflows.start(rolloutId, { input: plan, summary, memo: { view }, idempotency });
    // It runs now, so no failure may be answered as a refusal. Its workflow records it too, a little later.
    await this.catalog.rl.rollouts.update(rolloutId, (current) => current ?? view).catch(ignore);
    return this.read(rolloutId).catch(() => view);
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
