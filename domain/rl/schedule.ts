/** Which of a rollout's set-ups and episodes run, and when. It does no I/O, and its state is plain data. */
import { BuildQueue, type BuildQueueState, firstBuildQueue } from './build-queue.js';
import { excerpt } from './excerpts.js';
import { rlLimits } from './limits.js';
import type { FinishedGroup, Report } from './messages.js';

/** A group that has begun and has not been published. */
interface Group {
  readonly group: number;
  phase: 'waiting' | 'setting up' | 'ready' | 'failed';
  setUps: number;
  error?: string;
  readonly failedBuild?: Report['failedBuild'];
  /** For each episode, how many attempts at it have begun. */
  readonly attempts: number[];
  waiting: number[];
  readonly done: number[];
}

export interface Job {
  readonly workflowId: string;
  readonly group: number;
  /** Absent for a set-up. */
  readonly member?: number;
}

export interface ScheduleState {
  nextGroup: number;
  groups: Group[];
  running: Job[];
  retries: number;
  /** Only if some task had to be built. Groups then begin from here, and not from `nextGroup`. */
  builds?: BuildQueueState;
}

interface Shape {
  readonly tasks: readonly string[];
  readonly groupSize: number;
  readonly concurrency: number;
  readonly buildConcurrency: number;
  readonly attempts: number;
}

export function firstSchedule(groupCount: number, unbuilt: number[][]): ScheduleState {
  const state = { nextGroup: 0, groups: [], running: [], retries: 0 };
  if (unbuilt.length === 0) return state;
  return { ...state, nextGroup: groupCount, builds: firstBuildQueue(groupCount, unbuilt) };
}

export class Schedule {
  readonly builds: BuildQueue;

  constructor(
    private readonly rolloutId: string,
    private readonly shape: Shape,
    readonly state: ScheduleState = firstSchedule(shape.tasks.length, []),
  ) {
    this.builds = new BuildQueue(rolloutId, shape, state.builds ?? firstBuildQueue(0, []));
  }

  /** Builds, set-ups and episodes. */
  get children(): Pick<Job, 'workflowId' | 'member'>[] {
    return [...this.state.running, ...this.builds.state.running];
  }

  get isFinished(): boolean {
    return this.state.nextGroup === this.shape.tasks.length && this.state.groups.length === 0 && this.builds.isEmpty;
  }

  preparedId(group: number): string {
    return `${this.rolloutId}g${group}`;
  }

  #episodeId({ group, attempts }: Group, member: number): string {
    return `${this.preparedId(group)}m${member}a${attempts[member] ?? 0}`;
  }

  #newGroup(group: number): Group {
    const members = [...Array(this.shape.groupSize).keys()];
    return { group, phase: 'waiting', setUps: 0, attempts: members.map(() => 0), waiting: members, done: [] };
  }

  #begin(): Group | undefined {
    const { state } = this;
    const group = state.nextGroup < this.shape.tasks.length ? state.nextGroup++ : this.builds.state.built.shift();
    if (group === undefined) return undefined;
    const begun = this.#newGroup(group);
    state.groups.push(begun);
    return begun;
  }

  /** Episodes come before new set-ups, so that groups finish, and stream out, as early as they can. */
  #nextJob(): Job | undefined {
    const { groups } = this.state;
    const ready = groups.find(({ phase, waiting }) => phase === 'ready' && waiting.length > 0);
    const member = ready?.waiting.shift();
    if (ready && member !== undefined) {
      ready.attempts[member] = (ready.attempts[member] ?? 0) + 1;
      return { workflowId: `episode-${this.#episodeId(ready, member)}`, group: ready.group, member };
    }
    const next = groups.find(({ phase }) => phase === 'waiting') ?? this.#begin();
    if (!next) return undefined;
    next.phase = 'setting up';
    return { workflowId: `setup-${this.preparedId(next.group)}a${++next.setUps}`, group: next.group };
  }

  /** The jobs to start now. They count as running from here on. */
  take(maxJobs: number): Job[] {
    const jobs: Job[] = [];
    while (jobs.length < maxJobs && this.state.running.length < this.shape.concurrency) {
      const job = this.#nextJob();
      if (!job) break;
      jobs.push(job);
      this.state.running.push(job);
    }
    return jobs;
  }

  /** A second report of the same job changes nothing. One that fails while `isStopping` is dropped. */
  note(report: Report, isStopping: boolean): void {
    const { workflowId, error, mayRetry } = report;
    if (this.builds.note(report, isStopping)) this.state.retries++;
    const job = this.state.running.find((running) => running.workflowId === workflowId);
    const group = this.state.groups.find((open) => open.group === job?.group);
    if (!job || !group) return;
    this.state.running = this.state.running.filter((running) => running !== job);
    if (error !== undefined && isStopping) return;
    const { member } = job;
    const tries = member === undefined ? group.setUps : (group.attempts[member] ?? 0);
    const isRetried = error !== undefined && mayRetry === true && tries < this.shape.attempts;
    if (isRetried) this.state.retries++;
    else if (error !== undefined) group.error = excerpt(error, rlLimits.carriedErrorBytes);
    if (member !== undefined) (isRetried ? group.waiting : group.done).push(member);
    else if (isRetried) group.phase = 'waiting';
    else group.phase = error === undefined ? 'ready' : 'failed';
    if (group.phase === 'failed') group.done.push(...group.waiting.splice(0));
  }

  /** Groups whose episodes have all ended; with `evenIfShort`, any that has one. They are forgotten. */
  takeFinished(maxGroups: number, evenIfShort: boolean): FinishedGroup[] {
    const finished = this.state.groups
      .filter(({ done }) => done.length >= (evenIfShort ? 1 : this.shape.groupSize))
      .slice(0, maxGroups);
    this.state.groups = this.state.groups.filter((group) => !finished.includes(group));
    while (finished.length < maxGroups) {
      const failure = this.builds.takeFailed();
      if (!failure) break;
      const { error, failedBuild, attempt } = failure;
      const never = this.#newGroup(failure.group);
      finished.push({ ...never, phase: 'failed', setUps: attempt, error, failedBuild, done: never.waiting });
    }
    return finished.map((open) => ({
      group: open.group,
      taskId: this.shape.tasks[open.group] ?? '',
      preparedId: this.preparedId(open.group),
      error: open.error,
      failedBuild: open.failedBuild,
      members: open.done
        .toSorted((a, b) => a - b)
        .map((member) => ({
          member,
          episodeId: this.#episodeId(open, member),
          attempts: open.attempts[member] || open.setUps,
        })),
    }));
  }
}
