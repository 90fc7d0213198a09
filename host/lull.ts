import { readFileSync } from 'node:fs';
import { availableParallelism } from 'node:os';
import { setTimeout as sleep } from 'node:timers/promises';

const lookEveryMs = 250;
const maxWaitMs = 5000;
const tickMs = 10;
/** One processor for the chore, and some to spare. A machine with only one must be mostly idle. */
const minIdleCpus = Math.min(1.25, 0.625 * availableParallelism());

/** Of all processors together, since the machine started. */
function idleMs(): number {
  const [, idle = '', waitingForDisk = ''] =
    /^cpu +(?:\d+ ){3}(\d+) (\d+)/.exec(readFileSync('/proc/stat', 'utf8')) ?? [];
  return (Number(idle) + Number(waitingForDisk)) * tickMs;
}

async function isIdleForAWhile(): Promise<boolean> {
  const before = { at: performance.now(), idleMs: idleMs() };
  await sleep(lookEveryMs, undefined, { ref: false });
  return idleMs() - before.idleMs >= minIdleCpus * (performance.now() - before.at);
}

/**
 * Does a chore that makes things ahead, when that does not slow the starts that they are for: while the machine has a
 * processor to spare, or else bit by bit, once there has been no start for some seconds.
 */
export class LullWork {
  #startAt = -Infinity;
  #isDue = false;
  #isWorking = false;

  /** `step` does a little of the chore, and says whether there may be more. After a failure, the next start tries again. */
  constructor(
    private readonly step: () => Promise<boolean>,
    private readonly onFailure: (error: unknown) => void,
  ) {}

  /** Call at a start, which may have used something up. */
  postpone(): void {
    this.#startAt = performance.now();
    this.request();
  }

  request(): void {
    this.#isDue = true;
    if (this.#isWorking) return;
    this.#isWorking = true;
    this.#work().catch(this.onFailure);
  }

  async #work(): Promise<void> {
    try {
      while (this.#isDue) {
        const isIdle = await isIdleForAWhile();
        const lookedAt = performance.now();
        if (!isIdle && lookedAt - this.#startAt < maxWaitMs) continue;
        this.#isDue = false;
        let hasMore = await this.step();
        while (hasMore && isIdle && this.#startAt < lookedAt) hasMore = await this.step();
        if (hasMore) this.#isDue = true;
      }
    } finally {
      this.#isWorking = false;
    }
  }
}
