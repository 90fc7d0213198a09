import {
  ActivityCancellationType,
  ActivityFailure,
  CancellationScope,
  isCancellation,
  proxyActivities,
  TimeoutFailure,
} from '@temporalio/workflow';
import type { HostActivities as LifecycleActivities } from '../../activities/host.js';
import type { RlHostActivities } from '../../activities/rl/host.js';
import { backoffMs } from '../../domain/async.js';
import { CoppiceError } from '../../domain/errors.js';
import { hostQueue } from '../../domain/temporal/names.js';
import { quickly } from './activity-options.js';

const pickUpMs = 3000;
/** So that weeks of waiting for a host add little to a history. */
const maxPickUpMs = 3600_000;
const heartbeatMs = 4000;
const totalMs = 600_000;

/** With no generation, the host under whatever lease it has now. */
interface Target {
  readonly hostId: string;
  readonly generation?: number;
}

export type HostActivities = LifecycleActivities & RlHostActivities;
type Work<Value> = (host: HostActivities) => Promise<Value>;

const timeoutOf = (error: unknown): TimeoutFailure | undefined =>
  error instanceof ActivityFailure && error.cause instanceof TimeoutFailure ? error.cause : undefined;

/** Calls to hosts. A host's queue may never have a worker again, so the workflow decides what silence means. */
export class Hosts {
  readonly #waiting = new Map<CancellationScope, string>();

  constructor(private readonly timeScale: number) {}

  #queue(hostId: string, summary: string, silences: number): HostActivities {
    return proxyActivities<HostActivities>({
      taskQueue: hostQueue(hostId),
      summary: `${summary} on ${hostId}`,
      scheduleToStartTimeout: Math.round(backoffMs(silences, pickUpMs, maxPickUpMs) * this.timeScale),
      heartbeatTimeout: Math.round(heartbeatMs * this.timeScale),
      scheduleToCloseTimeout: Math.round((totalMs + backoffMs(silences, pickUpMs, maxPickUpMs)) * this.timeScale),
      cancellationType: ActivityCancellationType.TRY_CANCEL,
      // After one attempt, "never picked up" is certain, and another host can be tried at once.
      retry: silences === 0 ? { maximumAttempts: 1 } : { maximumAttempts: 3, initialInterval: '100 ms' },
    });
  }

  /** False while that cannot be known. */
  async isLost({ hostId, generation }: Target): Promise<boolean> {
    try {
      return await quickly.isHostLost(hostId, generation ?? undefined);
    } catch (error) {
      if (isCancellation(error)) throw error;
      return false;
    }
  }

  /** Makes calls that wait for the host look again at whether it is lost. */
  interrupt(hostId: string): void {
    for (const [scope, waitedFor] of this.#waiting) if (waitedFor === hostId) scope.cancel();
  }

  /** Repeats the call until the host answers or is lost. With `mayGiveUp`, fails if the first never arrives. */
  async call<Value>(target: Target, summary: string, work: Work<Value>, mayGiveUp = false): Promise<Value> {
    const { hostId } = target;
    for (let silences = 0; ; silences++) {
      const scope = new CancellationScope();
      this.#waiting.set(scope, hostId);
      try {
        return await scope.run(() => work(this.#queue(hostId, summary, silences)));
      } catch (error) {
        const wasInterrupted = isCancellation(error) && !CancellationScope.current().consideredCancelled;
        if (!timeoutOf(error) && !wasInterrupted) throw error;
        if (mayGiveUp && silences === 0 && timeoutOf(error)?.timeoutType === 'SCHEDULE_TO_START') {
          throw new CoppiceError('HostSilent', 'does not answer');
        }
      } finally {
        this.#waiting.delete(scope);
      }
      if (await this.isLost(target)) throw new CoppiceError('HostLost', `Host ${hostId} was lost`);
    }
  }

  /** Tries once. What a silent host keeps, its reconciler removes when it is back. */
  async remove(hostId: string, sandboxIds: readonly string[]): Promise<void> {
    await this.#queue(hostId, 'Remove', 0)
      .removeSandboxes(sandboxIds)
      .catch(() => undefined);
  }
}
