/** Which of a rollout's set-ups and episodes run, and when. It does no I/O, and its state is plain data. */
import { BuildQueue, type BuildQueueState, firstBuildQueue } from './build-queue.js';
import { excerpt } from './excerpts.js';
import { rlLimits } from './limits.js';
import type { BranchPoint, FinishedGroup, GroupUnderWay, LeafStart, Report } from './messages.js';
import type { Tree } from './tree.js';
import { type Numbering, numberOf } from './windows.js';

/** A group that has begun and has not been published. */
interface Group {
  readonly group: number;
  /** A tree is `waiting` again after each round, for the choice of its next leaves, which counts as a set-up. */
  phase: 'waiting' | 'setting up' | 'ready' | 'failed';
  setUps: number;
  error?: string;
  readonly failedBuild?: Report['failedBuild'];
  /** For each episode, how many attempts at it have begun. */
  readonly attempts: number[];
  waiting: number[];
  readonly done: number[];
  /** Of a tree: one for each member that may begin. Null stands for the set-up. */
  readonly starts?: (LeafStart | null)[];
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
  readonly groupSizes?: readonly number[];
  readonly concurrency: number;
  readonly buildConcurrency: number;
  readonly attempts: number;
  readonly tree?: Pick<Tree, 'roots' | 'rounds' | 'fanOut'>;
  /** Of a window. Its state counts groups from 0, and all that leaves it has the rollout's numbers. */
  readonly numbering?: Numbering;
}

const range = (from: number, to: number): number[] => Array.from({ length: to - from }, (_, at) => from + at);

export const episodeIdOf = (rolloutId: string, group: number, member: number, attempt: number): string =>
  `${rolloutId}g${group}m${member}a${attempt}`;

/** Nothing for an episode that no rollout started. */
export const rolloutOfEpisode = (episodeId: string): string | undefined => /^(.+)g\d+m\d+a\d+$/.exec(episodeId)?.[1];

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

  get underWay(): GroupUnderWay[] {
    return this.state.groups.map(({ group, attempts, done, waiting }) => ({
      group: this.numberOf(group),
      taskId: this.shape.tasks[group] ?? '',
      attempts,
      ended: done,
      waiting,
    }));
  }

  numberOf(group: number): number {
    return numberOf(group, this.shape.numbering);
  }

  preparedId(group: number): string {
    return `${this.rolloutId}g${this.numberOf(group)}`;
  }

  #episodeId({ group, attempts }: Group, member: number): string {
    return episodeIdOf(this.rolloutId, this.numberOf(group), member, attempts[member] ?? 0);
  }

  #newGroup(group: number): Group {
    const { tree, groupSizes } = this.shape;
    const groupSize = groupSizes?.[group] ?? this.shape.groupSize;
    const attempts = range(0, groupSize).map(() => 0);
    const waiting = range(0, tree?.roots ?? groupSize);
    return { group, phase: 'waiting', setUps: 0, attempts, waiting, done: [], starts: tree && waiting.map(() => null) };
  }

  #find(group: number | undefined): Group | undefined {
    return this.state.groups.find((open) => open.group === group);
  }

  /** Where a tree's leaf starts, unless that is the set-up. */
  startOf({ group, member = 0 }: Job): BranchPoint | undefined {
    const open = this.#find(group);
    const start = open?.starts?.[member];
    return open && start ? { episode: this.#episodeId(open, start[0]), step: start[1] } : undefined;
  }

  /** If the job is to grow a tree: its leaves so far, and how many to add. Rounds are even, and keep siblings together. */
  growthOf(job: Job): { episodeIds: string[]; count: number } | undefined {
    const { groupSize, tree } = this.shape;
    const open = this.#find(job.group);
    if (!tree || !open || job.member !== undefined || open.done.length === 0) return undefined;
    const perRound = tree.fanOut * Math.ceil((groupSize - tree.roots) / tree.rounds / tree.fanOut);
    return {
      episodeIds: range(0, open.done.length).map((member) => this.#episodeId(open, member)),
      count: Math.min(perRound, groupSize - open.done.length),
    };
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
    const preparedId = this.preparedId(next.group);
    const name = next.done.length === 0 ? `setup-${preparedId}` : `grow-${preparedId}m${next.done.length}`;
    return { workflowId: `${name}a${++next.setUps}`, group: next.group };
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
    const group = this.#find(job?.group);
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
    if (group.starts && !isRetried) this.#advanceTree(group, group.starts, report.starts);
    if (group.phase === 'failed') group.done.push(...group.waiting.splice(0));
  }

  #advanceTree(group: Group, starts: (LeafStart | null)[], added: Report['starts'] = []): void {
    const { groupSize } = this.shape;
    const known = starts.length;
    starts.push(...added);
    group.waiting.push(...range(known, group.phase === 'failed' ? groupSize : starts.length));
    if (group.phase !== 'ready' || group.done.length < starts.length || starts.length === groupSize) return;
    group.phase = 'waiting';
    group.setUps = 0;
  }

  /** Groups whose episodes have all ended; with `evenIfShort`, any that has one. They are forgotten. */
  takeFinished(maxGroups: number, evenIfShort: boolean): FinishedGroup[] {
    const finished = this.state.groups
      .filter(({ done, attempts }) => done.length >= (evenIfShort ? 1 : attempts.length))
      .slice(0, maxGroups);
    this.state.groups = this.state.groups.filter((group) => !finished.includes(group));
    while (finished.length < maxGroups) {
      const failure = this.builds.takeFailed();
      if (!failure) break;
      const { error, failedBuild, attempt } = failure;
      const never = this.#newGroup(failure.group);
      finished.push({
        ...never,
        phase: 'failed',
        setUps: attempt,
        error,
        failedBuild,
        done: [...never.attempts.keys()],
      });
    }
    return finished.map((open) => ({
      group: this.numberOf(open.group),
      taskId: this.shape.tasks[open.group] ?? '',
      preparedId: this.preparedId(open.group),
      error: open.error,
      failedBuild: open.failedBuild,
      ...(open.starts && { isTree: true }),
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
