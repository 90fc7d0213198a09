import { allows } from '../../domain/lifecycle.js';
import type { Report, RolloutUpdateName } from '../../domain/rl/messages.js';
import { rolloutLifecycle } from '../../domain/rl/rollout-states.js';
import type { RolloutView } from '../../domain/rl/rollout.js';
import { stateAfter } from '../shared/events.js';

/** The state that callers last asked for. */
export type DesiredState = (typeof rolloutLifecycle.transitions)[RolloutUpdateName]['to'];

/** What a rollout has been sent, until its loop comes to it. */
export class Inbox {
  #desired: DesiredState;
  readonly #reports: Report[] = [];

  /** The latest that a caller has named. */
  weightsVersion: string | undefined;
  /** The first of any episode. */
  warning: string | undefined;

  constructor(view: RolloutView | undefined) {
    this.#desired = (view?.state ?? 'running') as DesiredState;
    this.weightsVersion = view?.weightsVersion;
    this.warning = view?.warning;
  }

  get desired(): DesiredState {
    return this.#desired;
  }

  get hasReports(): boolean {
    return this.#reports.length > 0;
  }

  /** One that the table does not allow, such as a resume after a cancel, changes nothing. */
  receive(update: RolloutUpdateName): void {
    if (!allows(rolloutLifecycle, update, this.#desired)) return;
    this.#desired = stateAfter(rolloutLifecycle, update, this.#desired) as DesiredState;
  }

  addReport(report: Report): void {
    this.#reports.push(report);
  }

  takeReports(): Report[] {
    return this.#reports.splice(0);
  }
}
