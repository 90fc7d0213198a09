import { CancellationScope, condition } from '@temporalio/workflow';
import { Mutex } from 'async-mutex';

export interface EntityHooks {
  /** The error for a call that comes once the entity has begun to end. */
  refusal(): Error;
  /** Sees the error of each turn that fails, and may throw another in its place. */
  onFailure(error: unknown, wasCutShort: boolean): void;
  afterTurn?(): void;
}

/** What an entity does by itself, between its callers' turns. */
export interface Chores {
  /** When the next is due. Infinity if none is. */
  dueAt(): number;
  /** Whether a wait until `dueAt` should begin again. */
  hasMovedFrom(dueAt: number): boolean;
  run(): Promise<void>;
}

/**
 * Runs a long-lived workflow, a sandbox or an episode, whose handlers would otherwise interleave at every await.
 * Calls take turns; an end cuts short the one in progress; chores run between them.
 */
export class Entity {
  readonly #turns = new Mutex();
  #waiting = 0;
  #turn: CancellationScope | undefined;
  #ending: Promise<void> | undefined;

  constructor(private readonly hooks: EntityHooks) {}

  get isBusy(): boolean {
    return this.#turns.isLocked();
  }

  /** Somebody waits for the turn in progress to end. */
  get hasWaiters(): boolean {
    return this.#waiting > 0;
  }

  /** Stays true once it has ended. */
  get isEnding(): boolean {
    return this.#ending !== undefined;
  }

  requireOpen(): void {
    if (this.#ending) throw this.hooks.refusal();
  }

  takeTurn<Value>(work: () => Promise<Value>): Promise<Value> {
    this.#waiting++;
    return this.#turns.runExclusive(async () => {
      this.#waiting--;
      this.requireOpen();
      const turn = new CancellationScope();
      this.#turn = turn;
      try {
        return await turn.run(work);
      } catch (error) {
        this.hooks.onFailure(error, turn.consideredCancelled);
        throw error;
      } finally {
        this.#turn = undefined;
        this.hooks.afterTurn?.();
      }
    });
  }

  /** Runs `cleanUp` as the last turn, which nothing cancels. A later call only waits for the first. */
  end(cleanUp: () => Promise<void>): Promise<void> {
    if (this.#ending) return this.#ending;
    this.#turn?.cancel();
    this.#ending = CancellationScope.nonCancellable(() => this.#turns.runExclusive(cleanUp));
    return this.#ending;
  }

  async doChores(chores: Chores, shouldStop: () => boolean): Promise<void> {
    while (!shouldStop()) {
      const dueAt = chores.dueAt();
      const hasChanged = (): boolean => shouldStop() || chores.hasMovedFrom(dueAt);
      if (this.isEnding) await condition(shouldStop);
      else if (dueAt === Infinity) await condition(hasChanged);
      else if (dueAt > Date.now()) await condition(hasChanged, Math.ceil(dueAt - Date.now()));
      else await chores.run();
    }
  }
}
