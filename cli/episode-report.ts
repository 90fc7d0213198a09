/** What `coppice episodes` prints. Nearly all of it was written by a guest or a model. */
import type { EpisodeView, Grade } from '../domain/rl/episode.js';
import type { Blame, Diff, FileChange } from '../domain/rl/inspection.js';
import { isKept } from '../domain/rl/keeping.js';
import type { EpisodeSummary } from '../domain/rl/summaries.js';
import type { Transcript, TranscriptEntry } from '../domain/rl/transcript.js';
import { counted, plain, plainLines, printTable } from './output.js';

export const rewardText = (reward: number | null): string =>
  reward === null ? 'none' : String(Number(reward.toPrecision(6)));

/** The margin keeps such text from passing for a heading. */
function printQuoted(text: string | undefined, first = '  │ ', rest = first): void {
  if (!text) return;
  for (const [at, line] of plainLines(text).entries()) console.log(`${at === 0 ? first : rest}${line}`.trimEnd());
}

export function printSummaries(episodes: readonly EpisodeSummary[]): void {
  printTable([
    ['EPISODE', 'TASK', 'OUTCOME', 'REWARD', 'STEPS', 'KEPT', 'NOTE'],
    ...episodes.map(({ episodeId, task, state, outcome, reward, steps, keptUntil, error, warning }) => [
      episodeId,
      task,
      outcome ?? state,
      reward === null ? '-' : rewardText(reward),
      steps ?? '-',
      isKept({ keptUntil }) ? 'yes' : '-',
      plainLines(error ?? warning ?? '')
        .join(' ')
        .slice(0, 80),
    ]),
  ]);
}

export function printGrade(grade: Grade, label = 'Grade'): void {
  const { step, outcome, reward, rewards, error, warning, output, correctedTaskId } = grade;
  console.log(
    `${label} at step ${step}: reward ${rewardText(reward)}, ${outcome}${correctedTaskId ? ', by corrected tests' : ''}`,
  );
  const parts = Object.entries(rewards ?? {}).filter(([name]) => name !== 'reward');
  if (parts.length > 0) {
    console.log(`  ${plain(parts.map(([name, value]) => `${name} ${rewardText(value)}`).join(', '))}`);
  }
  printQuoted(error ?? undefined, '  Error: ', '  │ ');
  printQuoted(warning, '  Warning: ', '  │ ');
  if (output === '') console.log('  The verifier printed nothing.');
  printQuoted(output);
}

function printEntry({ step, source, message, reasoning, calls }: TranscriptEntry): void {
  const told = { system: 'System', user: 'User', agent: 'Repeated to the model' }[source];
  console.log(`\n${step === undefined ? told : `Step ${step}`}`);
  printQuoted(reasoning, '  ~ ');
  printQuoted(message, '  > ');
  for (const { command, output } of calls) {
    printQuoted(command || ' ', '  $ ', '  . ');
    printQuoted(output);
  }
}

/** 0, 1, 2, 5 is "0-2, 5". */
function rangesOf(steps: readonly number[]): string {
  const firsts = steps.filter((step, at) => steps[at - 1] !== step - 1);
  const lasts = steps.filter((step, at) => steps[at + 1] !== step + 1);
  return firsts.map((first, at) => (first === lasts[at] ? first : `${first}-${lasts[at] ?? ''}`)).join(', ');
}

function checkpointsText({ checkpoints, keptUntil, endedAt }: EpisodeView): string {
  if (checkpoints.length > 0) return `${rangesOf(checkpoints)}${keptUntil ? `, kept until ${keptUntil}` : ''}`;
  if (keptUntil !== undefined) return `expired at ${keptUntil}`;
  return endedAt === null ? 'none yet' : 'not kept';
}

export function printTranscript({ episode, entries, agentOutput }: Transcript): void {
  const { episodeId, task, state, reason, rolloutId, parent, policy, nextIndex, grade, earlierGrades = [] } = episode;
  const facts = {
    Episode: episodeId,
    Task: task,
    State: `${state} after ${counted(nextIndex, 'step')}${reason ? `. ${reason}` : ''}`,
    Reward: grade ? `${rewardText(grade.reward)}, ${grade.outcome}` : 'not graded',
    Warning: grade?.warning ?? episode.warning,
    Policy: policy,
    Rollout: rolloutId,
    'Branch of': parent && `${parent.episodeId} at step ${parent.step}`,
    Checkpoints: checkpointsText(episode),
  };
  printTable(Object.entries(facts).flatMap(([name, value]) => (value ? [[name, value]] : [])));
  const gradedBefore = entries.findIndex(({ step }) => step !== undefined && step > (grade?.step ?? Infinity));
  const cut = gradedBefore < 0 ? entries.length : gradedBefore;
  for (const entry of entries.slice(0, cut)) printEntry(entry);
  for (const earlier of earlierGrades) printGrade(earlier, `\nEarlier grade, replaced ${earlier.replacedAt},`);
  if (grade) printGrade(grade, '\nGrade');
  for (const entry of entries.slice(cut)) printEntry(entry);
  if (agentOutput) console.log('\nThe agent printed');
  printQuoted(agentOutput);
}

function detailsOf({ before, after }: FileChange): string {
  const only = before && after ? undefined : (before ?? after);
  if (only) return only.type === 'file' ? counted(only.bytes, 'byte') : only.type;
  return (['type', 'mode', 'owner', 'bytes'] as const)
    .flatMap((name) =>
      before?.[name] === after?.[name] ? [] : `${name} ${before?.[name] ?? ''} → ${after?.[name] ?? ''}`,
    )
    .join(', ');
}

export function printDiff({ from, to, files, omitted }: Diff, withPatches: boolean): void {
  for (const file of files) {
    const details = detailsOf(file);
    console.log(`${file.change.padEnd(7)}  ${plain(file.path)}${details && `  (${details})`}`);
    if (withPatches) printQuoted(file.patch);
  }
  const more = omitted > 0 ? `, and ${omitted} more; --path narrows it down` : '';
  console.error(`${counted(files.length, 'change')} from step ${from} to step ${to}${more}`);
}

export function printBlame({ grades, changes, failures }: Blame, { entries }: Transcript): void {
  const [first] = grades;
  if (first?.correctedTaskId) console.error('These rewards are by corrected tests.');
  if (first) console.log(`Step ${first.step}: reward ${rewardText(first.reward)}`);
  printQuoted(first?.warning, '  Warning: ', '  │ ');
  for (const { step, since, before, after } of changes) {
    const when = since === step - 1 ? `Step ${step}` : `Steps ${since + 1} to ${step}`;
    console.log(`${when}: reward ${rewardText(before)} → ${rewardText(after)}`);
    for (const entry of entries.filter((each) => each.step !== undefined && each.step > since && each.step <= step)) {
      for (const { command } of entry.calls) printQuoted(command, '  $ ', '  . ');
    }
    printQuoted(grades.find((grade) => grade.step === step)?.output);
  }
  if (first && changes.length === 0) console.log(`It is the same at ${counted(grades.length, 'checkpoint')}.`);
  for (const { step, error } of failures) console.error(`Step ${step} could not be graded: ${plain(error)}`);
}
