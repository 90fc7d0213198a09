import type { RolloutView } from '../domain/rl/rollout.js';
import { correctionFields, regrade } from './correction.js';
import { button, field, h, openDialog, quiet, replace, row, select } from './dom.js';
import { list, post } from './server.js';
import { dateText, outcomeLabels } from './wording.js';

const maxOffered = 100;

function selectionFields(ifNone: string) {
  const byOutcome = Object.entries(outcomeLabels).map(([name, label]) => [name, `With the outcome ${label}`] as const);
  const which = select([['', ifNone], ['failed', 'With a reward under 1, or none'], ...byOutcome]);
  const task = h('input', { type: 'text' });
  return {
    elements: [field('Episodes', which), field('Task', task, 'Its whole name. If this is empty, any task.')],
    read: () => ({
      tasks: task.value.trim() === '' ? undefined : [task.value.trim()],
      failed: which.value === 'failed' || undefined,
      outcomes: Object.hasOwn(outcomeLabels, which.value) ? [which.value] : undefined,
    }),
  };
}

export function openRetry(rolloutId: string): void {
  const { body } = openDialog('Run episodes again');
  const selection = selectionFields('With no reward, or all of the task below');
  const wholeGroups = h('input', { type: 'checkbox' });
  const start = async (): Promise<void> => {
    const view = await post<RolloutView>(`/rollouts/${rolloutId}/retry`, {
      ...selection.read(),
      wholeGroups: wholeGroups.checked,
    });
    location.hash = `#/rollout/${view.rolloutId}`;
  };
  replace(
    body,
    quiet('This starts a new rollout with the same policy and options.'),
    ...selection.elements,
    h('label', { class: 'row' }, wholeGroups, 'Run the rest of their groups too'),
    row(button('Start', start, { class: 'primary', busyLabel: 'Starting…' })),
  );
}

export function openRegrade(rolloutId: string): void {
  const dialog = openDialog('Regrade kept episodes');
  const selection = selectionFields('All');
  const tests = correctionFields();
  const result = h('div', { role: 'status' });
  const start = async () => regrade(rolloutId, { ...selection.read(), tests: await tests.read() }, result, dialog);
  replace(
    dialog.body,
    quiet('The tests run again on each last checkpoint. The policy is not called.'),
    ...selection.elements,
    ...tests.elements,
    row(button('Regrade', start, { class: 'primary', busyLabel: 'Regrading…' })),
    result,
  );
}

export async function openCompare(rolloutId: string): Promise<void> {
  const others = (await list<RolloutView>('/rollouts', maxOffered)).filter((view) => view.rolloutId !== rolloutId);
  const { body } = openDialog('Compare with another rollout');
  const labelOf = (view: RolloutView): string => `${view.name ?? view.rolloutId}, ${dateText(view.createdAt)}`;
  const other = select(
    others.map((view) => [view.rolloutId, labelOf(view)]),
    others[0]?.rolloutId,
  );
  const go = (): void => {
    location.hash = `#/compare/${rolloutId}?with=${other.value}`;
  };
  if (others.length === 0) replace(body, quiet('There is no other rollout.'));
  else replace(body, field('Rollout', other), row(button('Compare', go, { class: 'primary' })));
}
