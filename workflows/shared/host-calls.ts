import { CancellationScope, defineSignal, isCancellation, patched, setHandler } from '@temporalio/workflow';
import { ignore } from '../../domain/async.js';
import { CoppiceError } from '../../domain/errors.js';
import { interruptSignalOf } from '../../domain/sandbox/messages.js';
import { type HostActivities, localRead, onHost } from './activity-options.js';
import { timeoutOf } from './failures.js';

/** With no generation, the host under whatever lease it has now. */
interface Target {
  readonly hostId: string;
  readonly generation?: number;
}

/** Calls to hosts. A host's queue may never have a worker again, so the workflow decides what silence means. */
export class Hosts {
  /** The host that each call in progress waits for. */
  readonly #waiting = new Map<CancellationScope, string>();

  #isToldOfDeaths = false;

  constructor(private readonly timeScale: number) {}

  /** For the workflow that a sandbox names as its caller, which is signalled when the sandbox's host or its worker dies. */
  listenFor(sandboxId: string): void {
    this.#isToldOfDeaths = true;
    setHandler(defineSignal<[string]>(interruptSignalOf(sandboxId)), (hostId) => {
      // A worker of an earlier release may have had the signal, and done nothing.
      if ([...this.#waiting.values()].includes(hostId) && patched('interrupt-calls')) this.interrupt(hostId);
    });
  }

  /** False while that cannot be known. */
  async isLost({ hostId, generation }: Target): Promise<boolean> {
    try {
      return await localRead.isHostLost(hostId, generation ?? undefined);
    } catch (error) {
      if (isCancellation(error)) throw error;
      return false;
    }
  }

  /** Makes calls that wait for the host look again at whether it is lost. */
  interrupt(hostId: string): void {
    for (const [scope, waitedFor] of this.#waiting) {
      if (waitedFor === hostId) scope.cancel();
    }
  }

  /** Repeats the call until the host answers or is lost. With `mayGiveUp`, fails if the first never arrives. */
  async call<Value>(
    target: Target,
    summary: string,
    work: (host: HostActivities) => Promise<Value>,
    { mayGiveUp = false } = {},
  ): Promise<Value> {
    const { hostId } = target;
    for (let silences = 0; ; silences++) {
      const scope = new CancellationScope();
      this.#waiting.set(scope, hostId);
      try {
        return await scope.run(() => work(onHost(hostId, summary, this.timeScale, silences, this.#isToldOfDeaths)));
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
    await onHost(hostId, 'Remove', this.timeScale, 0).removeSandboxes(sandboxIds).catch(ignore);
  }
}
