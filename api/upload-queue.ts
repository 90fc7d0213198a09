import { Semaphore } from 'async-mutex';
import { CoppiceError } from '../domain/errors.js';

/** A sender that stalls would keep its turn for ever, so an upload is cut once it has been idle for this long. */
export const uploadIdleMs = 120_000;

/** Runs a few uploads at once, lets some more wait, and refuses the rest. */
export class UploadQueue {
  readonly #slots: Semaphore;
  #arrivals = 0;

  constructor(
    private readonly atOnce: number,
    private readonly mayWait: number,
  ) {
    this.#slots = new Semaphore(atOnce);
  }

  async run<Value>(upload: () => Promise<Value>): Promise<Value> {
    if (this.#arrivals >= this.atOnce + this.mayWait) {
      throw new CoppiceError('Busy', `${this.mayWait} uploads are already waiting`);
    }
    this.#arrivals++;
    try {
      return await this.#slots.runExclusive(upload);
    } finally {
      this.#arrivals--;
    }
  }
}
