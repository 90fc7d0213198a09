import { allHandlersFinished, CancellationScope, log } from '@temporalio/workflow';
import { hasType, problemOf } from '../../domain/errors.js';
import { followsPolicy } from '../../domain/rl/policy-facts.js';
import type { Chores } from '../shared/entity.js';
import { catchUpWithSandbox, takeCheckpoint } from './checkpoints.js';
import type { Episode } from './episode.js';

const retryMs = 30_000;
/** The least time between two tries at pausing a sandbox that is in use. */
const inUseRetryMs = 2000;

interface Chore {
  readonly what: 'expire' | 'abandon' | 'catch up' | 'pause' | 'checkpoint';
  readonly at: number;
}

/** What an episode does unasked: it pauses its sandbox when idle, takes checkpoints, and ends at its time or when abandoned. */
export class EpisodeChores implements Chores {
  #waitUntil = 0;

  constructor(private readonly episode: Episode) {}

  dueAt(): number {
    return this.#next().at;
  }

  /** Not during a turn, or each step would cost a new timer. */
  hasMovedFrom(dueAt: number): boolean {
    return !this.episode.entity.isBusy && this.dueAt() !== dueAt;
  }

  run(): Promise<void> {
    const { episode } = this;
    const { what } = this.#next();
    if (what === 'expire') {
      return episode.end('fail', `It outlived its ${episode.ledger.state.options.lifetimeSeconds} s`);
    }
    episode.mayHaveResumed = false;
    return episode.operate(undefined, () => this.#doInTurn(what)).catch((error: unknown) => this.#retryLater(error));
  }

  #next(): Chore {
    const { ledger, entity, mayHaveResumed, lastTurnAt, lastUsedAt } = this.episode;
    const { options, view, checkpoints } = ledger.state;
    if (mayHaveResumed && !entity.isBusy) return { what: 'catch up', at: 0 };
    const chores: Chore[] = [{ what: 'expire', at: Date.parse(view.createdAt) + 1000 * options.lifetimeSeconds }];
    const last = checkpoints.at(-1);
    if (options.abandonSeconds && !entity.isBusy && allHandlersFinished() && !followsPolicy(view)) {
      chores.push({ what: 'abandon', at: this.#after(lastUsedAt, options.abandonSeconds) });
    }
    if (view.state === 'running' && !entity.isBusy && last) {
      chores.push({ what: 'pause', at: this.#after(lastTurnAt, options.idleSeconds) });
      if (last.step < view.nextIndex) {
        chores.push({ what: 'checkpoint', at: this.#after(last.snapshot.takenAt, options.checkpointSeconds) });
      }
    }
    return chores.reduce((first, chore) => (chore.at < first.at ? chore : first));
  }

  /** 0 seconds means never. */
  #after(since: number, seconds: number): number {
    return seconds > 0 ? Math.max(this.#waitUntil, since + 1000 * seconds) : Infinity;
  }

  async #doInTurn(what: Exclude<Chore['what'], 'expire'>): Promise<void> {
    const { episode } = this;
    if (what === 'catch up') return catchUpWithSandbox(episode);
    if (what === 'abandon') return this.#abandon();
    const requireIdleMs = what === 'pause' ? 1000 * episode.ledger.state.options.idleSeconds : undefined;
    await takeCheckpoint(episode, what, requireIdleMs);
  }

  /** The pause fails if its sandbox is in use through its id. */
  async #abandon(): Promise<void> {
    const { episode } = this;
    const { abandonSeconds = 0 } = episode.ledger.state.options;
    await takeCheckpoint(episode, 'pause', 1000 * abandonSeconds).catch((error: unknown) => {
      if (!hasType(error, 'NoDiskSpace')) throw error;
    });
    void episode.end('close', `Nobody used it for ${abandonSeconds} s`);
  }

  #retryLater(error: unknown): void {
    if (CancellationScope.current().consideredCancelled) throw error;
    const isInUse = hasType(error, 'WrongState');
    if (isInUse) this.episode.lastUsedAt = Date.now();
    else log.warn('a chore failed and will be tried again', { ...problemOf(error) });
    this.#waitUntil = Date.now() + (isInUse ? inUseRetryMs : retryMs);
  }
}
