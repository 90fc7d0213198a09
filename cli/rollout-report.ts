import { closeSync, openSync, writeFileSync } from 'node:fs';
import { type Rollout, unreadGroups } from '../client/rollout.js';
import { groupedBy } from '../domain/grouped.js';
import { mean } from '../domain/mean.js';
import type { Result, RolloutView } from '../domain/rl/rollout.js';
import { plain, plainJson, plainLines, printTable, StatusLine } from './output.js';

const maxComplaintsShown = 10;

/** The chance that k of these, drawn without replacement, hold a reward of 1 or more. Undefined if there are too few. */
export function passAtK(rewards: readonly number[], k: number): number | undefined {
  const failures = rewards.filter((reward) => reward < 1).length;
  let allFail = 1;
  for (let drawn = 0; drawn < k; drawn++) allFail *= Math.max(0, failures - drawn) / (rewards.length - drawn);
  return rewards.length < k ? undefined : 1 - allFail;
}

type Scored = Pick<Result, 'task' | 'reward'>;

export function printSummary(episodes: readonly Scored[], groupSize: number): void {
  const ks = [...new Set([1, groupSize])];
  const rows = [...groupedBy(episodes, ({ task }) => task)]
    .sort(([a], [b]) => (a < b ? -1 : 1))
    .map(([task, all]) => {
      const rewards = all.flatMap(({ reward }) => reward ?? []);
      return {
        task,
        count: all.length,
        ungraded: all.length - rewards.length,
        scores: [mean(rewards), ...ks.map((k) => passAtK(rewards, k))],
      };
    });
  const sum = (name: 'count' | 'ungraded'): number => rows.reduce((total, row) => total + row[name], 0);
  const scores = [0, ...ks].map((_, column) => mean(rows.map((row) => row.scores[column])));
  const total = { task: 'all', count: sum('count'), ungraded: sum('ungraded'), scores };
  printTable([
    ['TASK', 'EPISODES', 'NO REWARD', 'MEAN REWARD', ...ks.map((k) => `PASS@${k}`)],
    ...[...rows, total].map((row) => [
      row.task,
      row.count,
      row.ungraded,
      ...row.scores.map((score) => score?.toFixed(3) ?? '-'),
    ]),
  ]);
}

export function progressOf({ state, progress }: RolloutView): string {
  const { finished, awaitingGroup = 0, total, running, settingUp, building, meanReward } = progress;
  const parts = [`${finished + awaitingGroup}/${total} episodes`, `${running} running`, `${settingUp} setting up`];
  if (building > 0) parts.push(`${building} task(s) to build`);
  parts.push(`mean reward ${meanReward?.toFixed(3) ?? '-'}`);
  return `${state}: ${parts.join(', ')}`;
}

export const causeOf = ({ error }: RolloutView): string => (error === undefined ? '' : `: ${plain(error)}`);

/** Opened before anything starts, so that a path that cannot be written costs nothing. */
export function openResults(path: string | undefined, flags: 'w' | 'wx'): number | undefined {
  try {
    return path === undefined ? undefined : openSync(path, flags);
  } catch (cause) {
    const exists = (cause as NodeJS.ErrnoException).code === 'EEXIST';
    throw new Error(
      exists
        ? `${path ?? ''} exists; remove it, or name another with --out`
        : `Cannot write ${(cause as Error).message}`,
      { cause },
    );
  }
}

/** Hands over each result from the first, and returns the rollout as it ended, with why any groups could not be read. */
export async function watch(
  rollout: Rollout,
  take: (result: Result) => unknown,
): Promise<RolloutView & { unread: string[] }> {
  const line = new StatusLine();
  const leave = (): never => {
    line.clear();
    console.error(
      `The rollout goes on. \`coppice rollout attach ${rollout.rolloutId}\` picks it up, and \`cancel\` ends it.`,
    );
    process.exit(130);
  };
  process.on('SIGINT', leave).on('SIGTERM', leave);
  let view = await rollout.describe();
  const unread: string[] = [];
  let cursor = 0;
  let hasWarned = false;
  for (;;) {
    line.show(progressOf(view));
    const page = await rollout.page(cursor, 1);
    for (const result of page.results) take(result);
    unread.push(...(page.errors ?? []));
    view = await rollout.describe();
    if (view.warning !== undefined && !hasWarned) {
      hasWarned = true;
      line.clear();
      console.error(`Warning: ${plain(view.warning)}`);
    }
    if (page.done) break;
    cursor = page.cursor;
  }
  line.clear();
  process.off('SIGINT', leave).off('SIGTERM', leave);
  return { ...view, unread };
}

/** Errors or warnings, of which only the first few distinct ones are kept. */
class Complaints {
  readonly #lines = new Set<string>();
  #count = 0;

  constructor(private readonly what: string) {}

  add(label: string, text: string): void {
    this.#count++;
    const brief = text.length > 400 ? `${text.slice(0, 200)} … ${text.slice(-200)}` : text;
    if (this.#lines.size < maxComplaintsShown) this.#lines.add(`${plain(label)}: ${brief}`);
  }

  say(): void {
    if (this.#count > 0) console.error(`${this.#count} episode(s) ${this.what}:`);
    for (const text of this.#lines) console.error(`  ${plainLines(text).join('\n    ')}`);
  }
}

/** Follows a rollout from its first result to its end. Fails unless it completed, and gave some reward. */
export async function follow(rollout: Rollout, file: number | undefined, asJson: boolean): Promise<void> {
  const scored: Scored[] = [];
  const errors = new Complaints('got no reward');
  const agentErrors = new Complaints("broke their verifier or their guest, and got the rollout's reward for that");
  const warnings = new Complaints('have a reward with a warning');
  const view = await watch(rollout, (result) => {
    const { task, outcome, reward, error, warning } = result;
    if (file !== undefined) writeFileSync(file, `${JSON.stringify(result)}\n`);
    if (asJson) console.log(plainJson(result));
    scored.push({ task, reward });
    if (reward === null) errors.add(`${task}: ${outcome}`, error ?? '');
    else if (outcome === 'agent_error') agentErrors.add(task, error ?? '');
    if (warning) warnings.add(task, warning);
  });
  if (file !== undefined) closeSync(file);
  for (const complaints of [errors, agentErrors, warnings]) complaints.say();
  if (!asJson) printSummary(scored, view.groupSize);
  const { finished, total, meanReward } = view.progress;
  if (view.state !== 'completed') {
    throw new Error(`The rollout ended as ${view.state}, after ${finished} of ${total} episodes${causeOf(view)}`);
  }
  if (view.unread.length > 0) throw unreadGroups(view.unread);
  if (meanReward === null) throw new Error(`None of the ${total} episode(s) got a reward`);
}
