import type { Grade } from '../domain/rl/episode.js';
import type { Diff, FileChange } from '../domain/rl/inspection.js';
import type { Transcript } from '../domain/rl/transcript.js';
import { correctionFields, regrade } from './correction.js';
import { badge, button, type Child, facts, h, openDialog, quiet, replace, row } from './dom.js';
import { post } from './server.js';
import { counted, outcomeLabels, printed, readable, rewardBadge, rounded, sizeText } from './wording.js';

const changeTones = { added: 'good', removed: 'bad', changed: 'busy' } as const;
const lineLooks: Readonly<Record<string, string>> = { '+': 'added', '-': 'removed', '@': 'quiet' };

export function drawGrade({ outcome, reward, rewards, error, warning, output, correctedTaskId }: Grade): Child[] {
  const parts = Object.entries(rewards ?? {}).filter(([name]) => name !== 'reward');
  return [
    row(
      'Reward',
      rewardBadge(reward),
      h('span', { class: 'quiet' }, outcomeLabels[outcome], correctedTaskId && ', by corrected tests'),
    ),
    parts.length > 0 && facts(parts.map(([name, value]) => [name, rounded(value)])),
    warning !== undefined && h('p', { class: 'note' }, readable(warning)),
    error !== null && h('div', { class: 'note bad' }, printed(error)),
    output ? printed(output) : quiet(output === '' ? 'The verifier printed nothing.' : 'The verifier did not run.'),
  ];
}

function drawChange({ path, change, before, after, patch }: FileChange): HTMLElement {
  const [was, is] = [before, after].map(
    (state) =>
      state &&
      `${state.type === 'file' ? sizeText(state.bytes) : state.type}, mode ${state.mode}, owner ${state.owner}`,
  );
  const lines = readable(patch ?? '')
    .split('\n')
    .map((line) => h('span', { class: lineLooks[line.charAt(0)] ?? '' }, `${line}\n`));
  return h(
    'section',
    {},
    h('h3', {}, badge(change, changeTones[change]), ' ', h('code', {}, readable(path))),
    h('small', { class: 'quiet' }, [...new Set([was, is])].filter(Boolean).join(' → ')),
    patch !== undefined && h('pre', { class: 'patch' }, ...lines),
  );
}

/** Opens a dialog at once, and fills it when the work is done. Closing it stops the work. */
async function showResult(
  title: string,
  waiting: string,
  work: (closed: AbortSignal) => Promise<Child[]>,
): Promise<void> {
  const { body, closed } = openDialog(title, 'wide');
  body.role = 'status';
  replace(body, quiet(waiting));
  try {
    replace(body, ...(await work(closed)));
  } catch (error) {
    replace(body);
    if (!closed.aborted) throw error;
  }
}

export function openChanges(episodeId: string, from: number, to: number): Promise<void> {
  const title = from === to - 1 ? `Files changed in step ${to}` : `Files changed in steps ${from + 1} to ${to}`;
  return showResult(title, 'Comparing two forks of the guest…', async (closed) => {
    const { files, omitted } = await post<Diff>(`/episodes/${episodeId}/diff`, { from, to }, closed);
    const count = `${counted(files.length, 'change')}${omitted > 0 ? `, and ${omitted} more that are not shown` : ''}`;
    return [quiet(files.length === 0 ? 'No file changed.' : count), ...files.map(drawChange)];
  });
}

export function openGrade(episodeId: string, step: number): Promise<void> {
  return showResult(`Grade at step ${step}`, 'Running the tests in a fork…', async (closed) =>
    drawGrade(await post<Grade>(`/episodes/${episodeId}/grade`, { step, tests: {} }, closed)),
  );
}

export function openCorrection({
  episode: { episodeId, rolloutId, task, endedAt },
  verifierCommand,
}: Transcript): void {
  const dialog = openDialog('Correct the tests');
  const tests = correctionFields(verifierCommand);
  const result = h('div', { role: 'status' });
  const tryHere = async (): Promise<void> => {
    replace(result);
    replace(result, ...drawGrade(await post<Grade>(`/episodes/${episodeId}/grade`, { tests: await tests.read() })));
  };
  const regradeAll = async () => regrade(rolloutId ?? '', { tasks: [task], tests: await tests.read() }, result, dialog);
  const mayRegrade = rolloutId !== null && endedAt !== null;
  replace(
    dialog.body,
    ...tests.elements,
    row(
      button('Try on this episode', tryHere, { class: 'primary', busyLabel: 'Grading…' }),
      mayRegrade && button('Regrade this task', regradeAll, { busyLabel: 'Regrading…' }),
    ),
    quiet(
      'A try changes no reward.',
      mayRegrade && " A regrading changes those of the task's kept episodes in the rollout.",
    ),
    result,
  );
}
