import type { z } from 'zod';
import type { Amount } from '../domain/collection.js';
import type { Regrade, regradeRequestSchema, retryRequestSchema } from '../domain/rl/inspection.js';
import type { Result, ResultsPage, RolloutView } from '../domain/rl/rollout.js';
import type { Sequence } from '../domain/rl/sequences.js';
import type { Comparison, RolloutReport, RolloutStorage } from '../domain/rl/summaries.js';
import type { Connection, JobWatch } from './connection.js';
import { newKey } from './episode.js';
import { rolloutSequences, type SequenceOptions } from './sequences.js';

export const unreadGroups = (errors: readonly string[]): Error =>
  new Error(`The results of ${errors.length} group(s) cannot be read: ${errors.slice(0, 5).join('; ')}`);

/** A rollout runs on the server, whether or not anything here watches it. */
export class Rollout {
  constructor(
    private readonly api: Connection,
    readonly rolloutId: string,
  ) {}

  get #path(): string {
    return `/coppice/v1/rollouts/${encodeURIComponent(this.rolloutId)}`;
  }

  #call<Value>(method: string, path = '', body?: object, headers?: Record<string, string>): Promise<Value> {
    return this.api.patiently(() => this.api.call<Value>(method, this.#path + path, body, headers));
  }

  describe(): Promise<RolloutView> {
    return this.#call('GET');
  }

  /** Waits up to `waitSeconds` if there is nothing new. */
  page(cursor: number, waitSeconds = 0): Promise<ResultsPage> {
    return this.#call('GET', `/results?cursor=${cursor}&wait=${waitSeconds}`);
  }

  /**
   * Each group as it finishes, until the rollout is over. `skip` is how many have been seen before.
   * If some cannot be read, it fails after all the others.
   */
  async *groups(skip = 0): AsyncGenerator<Result[], void> {
    const unread: string[] = [];
    let cursor = skip;
    for (;;) {
      const page = await this.page(cursor, 30);
      unread.push(...(page.errors ?? []));
      for (const group of new Set(page.results.map((result) => result.group))) {
        yield page.results.filter((result) => result.group === group);
      }
      if (page.done) break;
      cursor = page.cursor;
    }
    if (unread.length > 0) throw unreadGroups(unread);
  }

  /** The same groups, as a trainer takes them. */
  sequences(options?: SequenceOptions & { readonly skip?: number }): AsyncGenerator<Sequence[], void> {
    return rolloutSequences(this.api, this.rolloutId, options);
  }

  /** Nothing new starts, and running episodes stop before they next ask the policy. */
  pause(): Promise<RolloutView> {
    return this.#call('POST', '/pause');
  }

  /** Later turns are recorded with `weightsVersion`. */
  resume(weightsVersion?: string | number): Promise<RolloutView> {
    return this.#call('POST', '/resume', { weightsVersion });
  }

  cancel(): Promise<RolloutView> {
    return this.#call('POST', '/cancel');
  }

  /** Deletes it from the server, with its results, trajectories and kept checkpoints. It must have ended. */
  remove(): Promise<Amount> {
    return this.api.runJob(`${this.#path}/removal`);
  }

  report(): Promise<RolloutReport> {
    return this.#call('GET', '/report');
  }

  storage(): Promise<RolloutStorage> {
    return this.#call('GET', '/storage');
  }

  /** This one is A. */
  compare(otherId: string): Promise<Comparison> {
    return this.#call('GET', `/compare/${encodeURIComponent(otherId)}`);
  }

  /** Starts a new rollout. By default it runs the episodes that got no reward, or never ran. */
  async retry(request: z.input<typeof retryRequestSchema> = {}): Promise<Rollout> {
    return new Rollout(this.api, (await this.#call<RolloutView>('POST', '/retry', request, newKey())).rolloutId);
  }

  /** Grades its kept episodes again. Their old grades stay on record. */
  regrade(request: z.input<typeof regradeRequestSchema> = {}, watch?: JobWatch): Promise<Regrade> {
    return this.api.runJob(`${this.#path}/regrade`, request, watch);
  }
}
