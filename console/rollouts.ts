import type { Trajectory } from '../domain/rl/atif.js';
import type { EpisodeView } from '../domain/rl/episode.js';
import type { Result, ResultsPage, RolloutView } from '../domain/rl/rollout.js';
import { button, type Child, facts, gauge, h, link, type Page, rounded, showIfChanged, table } from './dom.js';
import { call, get, list, workflowLink } from './server.js';

const rowsAtOnce = 200;
const maxBars = 10;
const actionsByState: Partial<Record<RolloutView['state'], string[]>> = {
  running: ['Pause', 'Cancel'],
  paused: ['Resume', 'Cancel'],
};

export function rolloutsPage(): Page {
  const element = h('div');
  const rowOf = ({ rolloutId, name, state, policy, progress, createdAt }: RolloutView) => [
    link(`rollout/${rolloutId}`, name ?? rolloutId),
    state,
    policy,
    gauge(progress.finished, progress.total),
    rounded(progress.meanReward),
    new Date(createdAt).toLocaleString(),
  ];
  const headings = ['Rollout', 'State', 'Policy', 'Episodes', 'Mean reward', 'Started'];
  return {
    element,
    async refresh() {
      const views = await list<RolloutView>('/rollouts', 100);
      showIfChanged(element, views, () => [
        h('h1', {}, 'Rollouts'),
        table(headings, views.map(rowOf), 'None yet. `coppice rollout` starts one.'),
      ]);
    },
  };
}

/** A bar for each reward while there are few, and for each tenth of their range after that. */
function distribution(results: readonly Result[]): HTMLElement {
  const rewards = results.flatMap(({ reward }) => reward ?? []).sort((a, b) => a - b);
  const least = rewards[0] ?? 0;
  const most = rewards.at(-1) ?? 0;
  const width = new Set(rewards).size > maxBars ? (most - least) / maxBars : 0;
  const counts = new Map<string, number>();
  for (const reward of rewards) {
    const from = least + width * Math.min(maxBars - 1, Math.floor((reward - least) / width));
    const label = width > 0 ? `${rounded(from)} to ${rounded(from + width)}` : rounded(reward);
    counts.set(label, (counts.get(label) ?? 0) + 1);
  }
  if (rewards.length < results.length) counts.set('none', results.length - rewards.length);
  return table(
    ['Reward', 'Episodes'],
    [...counts].map(([label, count]) => [label, gauge(count, results.length)]),
    'No group has finished.',
  );
}

export function rolloutPage(rolloutId: string): Page {
  const summary = h('div');
  const listing = h('div');
  const results: Result[] = [];
  let cursor = 0;
  let rowsShown = rowsAtOnce;
  const action = (label: string) =>
    button(label, async () => {
      if (label !== 'Cancel' || confirm('Cancel this rollout? This cannot be undone.')) {
        await call('POST', `/coppice/v1/rollouts/${rolloutId}/${label.toLowerCase()}`);
      }
    });

  const unread: string[] = [];
  const drawSummary = ({ name, state, error, policy, progress }: RolloutView): Child[] => [
    h('h1', {}, `Rollout ${name ?? rolloutId}`),
    h('div', { class: 'row' }, ...(actionsByState[state] ?? []).map(action)),
    facts([
      ['State', error === undefined ? state : `${state}: ${error}`],
      ['Policy', policy],
      ['Episodes', gauge(progress.finished, progress.total)],
      ['Under way', `${progress.running} episodes, ${progress.settingUp} set-ups`],
      [
        'Outcomes',
        Object.entries(progress.outcomes)
          .flatMap(([outcome, count]) => (count > 0 ? `${count} ${outcome}` : []))
          .join(', '),
      ],
      ['Retries', progress.retries],
      ['Mean reward', rounded(progress.meanReward)],
      ['Workflow', workflowLink(`rollout-${rolloutId}`)],
    ]),
  ];
  const rowOf = ({ task, member, episode, outcome, reward, steps, error, trajectory }: Result) => [
    task,
    trajectory ? link(`episode/${episode}`, `episode ${member}`) : `episode ${member}`,
    outcome,
    rounded(reward),
    steps,
    error?.slice(0, 200),
  ];
  const showResults = (): void =>
    showIfChanged(listing, [cursor, rowsShown], () => [
      unread.length > 0 && h('p', {}, `${unread.length} group(s) cannot be read. ${unread[0] ?? ''}`),
      distribution(results),
      h('h2', {}, 'Episodes'),
      table(
        ['Task', 'Trajectory', 'Outcome', 'Reward', 'Steps', 'Error'],
        results.slice(0, rowsShown).map(rowOf),
        'None has finished.',
      ),
      results.length > rowsShown && button('Show more', showMore),
    ]);
  const showMore = (): void => {
    rowsShown += rowsAtOnce;
    showResults();
  };

  return {
    element: h('div', {}, summary, listing),
    async refresh() {
      const view = await get<RolloutView>(`/rollouts/${rolloutId}`);
      showIfChanged(summary, view, () => drawSummary(view));
      while (cursor < view.progress.groupsFinished) {
        const page = await get<ResultsPage>(`/rollouts/${rolloutId}/results?cursor=${cursor}`);
        results.push(...page.results);
        unread.push(...(page.errors ?? []));
        cursor = page.cursor;
      }
      showResults();
    },
  };
}

/** An agent in the guest has tools of its own, with any arguments. */
function commandIn(given: Readonly<Record<string, unknown>>): string {
  const text = given.command ?? given.unparsed;
  return typeof text === 'string' ? text : JSON.stringify(given);
}

function drawStep(step: Trajectory['steps'][number]): HTMLElement {
  const turn = 'timestamp' in step ? step : undefined;
  const calls = (turn?.tool_calls ?? []).flatMap(({ arguments: given }, at) => [
    h('pre', {}, h('strong', {}, `$ ${commandIn(given)}`), '\n', turn?.observation?.results[at]?.content),
  ]);
  const reasoning =
    turn?.reasoning_content && h('details', {}, h('summary', {}, 'Reasoning'), h('pre', {}, turn.reasoning_content));
  return h(
    'section',
    {},
    h('h2', {}, `${step.step_id}. ${step.source}`),
    reasoning,
    step.message && h('pre', {}, step.message),
    ...calls,
  );
}

export function episodePage(episodeId: string): Page {
  const element = h('div');
  let seen = '';
  return {
    element,
    async refresh() {
      const view = await get<EpisodeView>(`/episodes/${episodeId}`);
      if (JSON.stringify(view) === seen) return;
      const { steps } = await get<Trajectory>(`/episodes/${episodeId}/trajectory?prompts=compact`);
      seen = JSON.stringify(view);
      showIfChanged(element, view, () => [
        h('h1', {}, `Episode of ${view.task}`),
        facts([
          ['State', view.state],
          ['Outcome', view.grade?.outcome],
          ['Rewards', view.grade?.rewards && JSON.stringify(view.grade.rewards)],
          ['Error', view.grade?.error ?? view.reason],
          ['Rollout', view.rolloutId && link(`rollout/${view.rolloutId}`, view.rolloutId)],
          [
            'Branch of',
            view.parent &&
              link(`episode/${view.parent.episodeId}`, `${view.parent.episodeId}, step ${view.parent.step}`),
          ],
          ['Sandbox', view.sandboxId && link(`tree/${view.sandboxId}`, view.sandboxId)],
          ['Workflow', workflowLink(`episode-${episodeId}`)],
        ]),
        ...steps.map(drawStep),
        view.grade?.output && h('section', {}, h('h2', {}, 'Verifier'), h('pre', {}, view.grade.output)),
      ]);
    },
  };
}
