/** Runs the packer on a thread of low priority, so that hashing delays neither guests nor commands. */
import { once } from 'node:events';
import { setPriority } from 'node:os';
import { isMainThread, parentPort, Worker, workerData } from 'node:worker_threads';
import { problemOf, type Problem, CoppiceError } from '../../domain/errors.js';
import type { PageMap } from '../page-map.js';
import type { Pack } from './pack.js';
import { type LayerFile, packLayers } from './packer.js';

const threadRole = 'packer';
const niceness = 10;

/** A list of files starts a job, and null asks for its next step. */
type Order = readonly LayerFile[] | null;
type Step = IteratorResult<Pack, PageMap[]> | { readonly problem: Problem };

if (!isMainThread && workerData === threadRole) {
  // On Linux this changes only the calling thread, and the threads that it starts.
  setPriority(niceness);
  let job = packLayers([]);
  const step = async (order: Order): Promise<Step> => {
    if (order) {
      await job.return([]);
      job = packLayers(order);
    }
    return job.next();
  };
  parentPort?.on('message', (order: Order) => {
    void step(order)
      .catch((error: unknown) => ({ problem: problemOf(error) }))
      .then((result) => parentPort?.postMessage(result));
  });
}

/** Does one job at a time. */
export class PackerThread {
  readonly #worker = new Worker(new URL(import.meta.url), { workerData: threadRole });
  readonly #death = new AbortController();

  constructor() {
    this.#worker.on('error', (error) => this.#death.abort(error)).unref();
    this.#worker.on('exit', () => this.#death.abort(new Error('The packer has exited')));
  }

  get isAlive(): boolean {
    return !this.#death.signal.aborted;
  }

  /** The next pack is made only once `take` has accepted the last. */
  async pack(files: readonly LayerFile[], take: (pack: Pack) => Promise<void>): Promise<PageMap[]> {
    for (let order: Order = files; ; order = null) {
      this.#worker.postMessage(order);
      const [step] = (await once(this.#worker, 'message', { signal: this.#death.signal })) as [Step];
      if ('problem' in step) throw new CoppiceError(step.problem.type, step.problem.message);
      if (step.done) return step.value;
      await take(step.value);
    }
  }
}
