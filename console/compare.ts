import type { RolloutView } from '../domain/rl/rollout.js';
import type { Comparison } from '../domain/rl/summaries.js';
import type { Address } from './address.js';
import { badge, type Child, facts, h, link, type Page, quiet, showIfChanged, table } from './dom.js';
import { get } from './server.js';
import { counted, rounded } from './wording.js';

const maxRows = 500;

function differenceCell(difference: number | null): Child {
  if (difference === null || difference === 0) return rounded(difference);
  return difference > 0 ? badge(`+${rounded(difference)}`, 'good') : badge(rounded(difference), 'bad');
}

function draw(a: RolloutView, b: RolloutView, { tasks, shared }: Comparison): Child[] {
  const size = (difference: number | null): number => Math.abs(difference ?? 0);
  const largest = new Set(tasks.toSorted((x, y) => size(y.difference) - size(x.difference)).slice(0, maxRows));
  const scoreCell = ({ rolloutId }: RolloutView, task: string, score: Comparison['tasks'][number]['a']) =>
    score.episodes === 0
      ? 'not run'
      : link(`rollout/${rolloutId}?search=${encodeURIComponent(task)}`, rounded(score.meanReward));
  const rows = tasks
    .filter((each) => largest.has(each))
    .map(({ task, ...each }) => [
      h('span', { class: 'name', title: task }, task),
      scoreCell(a, task, each.a),
      scoreCell(b, task, each.b),
      differenceCell(each.difference),
    ]);
  return [
    h('h1', {}, 'Two rollouts, task by task'),
    facts([
      ['A', link(`rollout/${a.rolloutId}`, a.name ?? a.rolloutId)],
      ['B', link(`rollout/${b.rolloutId}`, b.name ?? b.rolloutId)],
      [
        'Mean reward',
        `${rounded(shared.a)} in A and ${rounded(shared.b)} in B, over the tasks that have a reward in both`,
      ],
      ['Tasks', `B is better at ${shared.better}, worse at ${shared.worse}, and the same at ${shared.same}`],
    ]),
    table('Tasks', ['Task', 'A', 'B', 'B − A'], rows, 'No group has finished.'),
    rows.length < tasks.length &&
      quiet(`These are the ${rows.length} of ${counted(tasks.length, 'task')} that differ most.`),
  ];
}

export function comparePage({ id, query }: Address): Page {
  const element = h('div');
  const otherId = encodeURIComponent(query.get('with') ?? id);
  let seen = '';
  return {
    element,
    title: 'Comparison',
    async refresh() {
      const [a, b] = await Promise.all([get<RolloutView>(`/rollouts/${id}`), get<RolloutView>(`/rollouts/${otherId}`)]);
      if (JSON.stringify([a, b]) === seen) return;
      const comparison = await get<Comparison>(`/rollouts/${id}/compare/${otherId}`);
      seen = JSON.stringify([a, b]);
      showIfChanged(element, comparison, () => draw(a, b, comparison));
    },
  };
}
