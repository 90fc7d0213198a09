/** Which of a rollout's builds run, and when. It does no I/O, and its state is plain data. */
import { excerpt } from './excerpts.js';
import { rlLimits } from './limits.js';
import type { Report } from './messages.js';
import { type Numbering, numberOf } from './windows.js';

/** Groups whose tasks need the same builds. The first one's task stands for them all. */
type Sharers = number[];

export interface BuildJob {
  readonly workflowId: string;
  readonly groups: Sharers;
  readonly attempt: number;
}

export interface BuildQueueState {
  readonly waiting: Sharers[];
  readonly retrying: BuildJob[];
  running: BuildJob[];
  /** Groups that may be set up. */
  readonly built: number[];
  readonly failed: (BuildJob & Pick<Report, 'error' | 'failedBuild'>)[];
}

export function firstBuildQueue(groupCount: number, unbuilt: Sharers[]): BuildQueueState {
  const waiting = new Set(unbuilt.flat());
  const built = [...Array(groupCount).keys()].filter((group) => !waiting.has(group));
  return { waiting: unbuilt, retrying: [], running: [], built, failed: [] };
}

export class BuildQueue {
  constructor(
    private readonly rolloutId: string,
    private readonly shape: {
      readonly buildConcurrency: number;
      readonly attempts: number;
      readonly numbering?: Numbering;
    },
    readonly state: BuildQueueState,
  ) {}

  /** For each build that has not ended, the groups that wait for it. */
  get unbuilt(): Sharers[] {
    const { waiting, retrying, running } = this.state;
    return [...running, ...retrying].map(({ groups }) => groups).concat(waiting);
  }

  get isEmpty(): boolean {
    const { waiting, retrying, running, built, failed } = this.state;
    return [waiting, retrying, running, built, failed].every((list) => list.length === 0);
  }

  /** The jobs to start now. None while failures wait to be published, so that those cannot pile up. */
  take(maxJobs: number): BuildJob[] {
    const { waiting, retrying, running, failed } = this.state;
    const jobs: BuildJob[] = [];
    while (jobs.length < maxJobs && running.length < this.shape.buildConcurrency && failed.length === 0) {
      const earlier = retrying.shift();
      const groups = earlier?.groups ?? waiting.shift();
      if (!groups) break;
      const attempt = (earlier?.attempt ?? 0) + 1;
      const job = {
        workflowId: `builds-${this.rolloutId}g${numberOf(groups[0] ?? 0, this.shape.numbering)}a${attempt}`,
        groups,
        attempt,
      };
      jobs.push(job);
      running.push(job);
    }
    return jobs;
  }

  /** Returns whether the job will be tried again. One that fails while `isStopping` is dropped. */
  note({ workflowId, error, mayRetry, failedBuild }: Report, isStopping: boolean): boolean {
    const { state } = this;
    const job = state.running.find((running) => running.workflowId === workflowId);
    if (!job) return false;
    state.running = state.running.filter((running) => running !== job);
    if (isStopping) return false;
    const isRetried = error !== undefined && mayRetry === true && job.attempt < this.shape.attempts;
    if (isRetried) state.retrying.push(job);
    else if (error === undefined) state.built.push(...job.groups);
    else state.failed.push({ ...job, error: excerpt(error, rlLimits.carriedErrorBytes), failedBuild });
    return isRetried;
  }

  /** One group whose build failed. It is forgotten. */
  takeFailed(): (BuildQueueState['failed'][number] & { readonly group: number }) | undefined {
    const [failure] = this.state.failed;
    const group = failure?.groups.shift();
    if (failure?.groups.length === 0) this.state.failed.shift();
    return failure && group !== undefined ? { ...failure, group } : undefined;
  }
}
