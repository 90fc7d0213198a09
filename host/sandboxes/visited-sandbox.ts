import { LiveSandbox } from './live-sandbox.js';

/** Knows when a client last used it: for a command, a transfer or a port. */
export class VisitedSandbox extends LiveSandbox {
  /** Set from when it is found idle until its pause is over. A request that it took now would be cut. */
  isFallingAsleep = false;
  #leftAt = -Infinity;

  get idleMs(): number {
    return this.streamCount > 0 ? 0 : performance.now() - this.#leftAt;
  }

  override track(stream: Parameters<LiveSandbox['track']>[0]): void {
    super.track(stream);
    stream.once('close', () => {
      this.#leftAt = performance.now();
    });
  }
}
