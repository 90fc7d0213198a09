import type { Logger } from '../../domain/process/log.js';
import { signalVm } from '../vm-process.js';
import { monotonicMs } from './protocol.js';

const refreezeMs = 100;

/** Stops the VMs when the host's lease lapses, so that they can safely be started elsewhere. */
export class LeaseGuard {
  #untilMs = 0;
  #frozen = false;
  #timer: NodeJS.Timeout | undefined;

  constructor(
    private readonly vmFolders: () => string[],
    private readonly log: Logger,
  ) {}

  get isValid(): boolean {
    return monotonicMs() < this.#untilMs;
  }

  /** May shorten the lease: a worker with a new generation owes nothing to what the last one granted. */
  renew(untilMs: number): void {
    this.#untilMs = untilMs;
    if (this.#frozen && this.isValid) {
      this.log.info('the lease is renewed; thawing the VMs');
      this.#frozen = false;
      for (const folder of this.vmFolders()) signalVm(folder, 'SIGCONT');
    }
    this.#check();
  }

  #check(): void {
    clearTimeout(this.#timer);
    if (!this.isValid) {
      if (!this.#frozen) this.log.warn('the lease has lapsed; freezing the VMs');
      this.#frozen = true;
      // Again and again, to catch a VMM that was being started.
      for (const folder of this.vmFolders()) signalVm(folder, 'SIGSTOP');
    }
    this.#timer = setTimeout(this.#check.bind(this), this.isValid ? this.#untilMs - monotonicMs() : refreezeMs);
  }
}
