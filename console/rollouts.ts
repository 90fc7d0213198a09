import type { Outcome } from '../domain/rl/episode.js';
import type { RolloutView } from '../domain/rl/rollout.js';
import type { RolloutReport, RolloutStorage } from '../domain/rl/summaries.js';
import type { Address } from './address.js';
import { button, type Child, facts, gauge, h, link, type Page, row, showIfChanged, table } from './dom.js';
import { EpisodeTable } from './episode-table.js';
import { openCompare, openRegrade, openRetry } from './rollout-dialogs.js';
import { get, list, post, workflowLink } from './server.js';
import { counted, outcomeLabels, printed, rounded, sizeText, stateBadge, when } from './wording.js';

const maxListed = 100;

const endedOf = ({ progress: { finished, awaitingGroup = 0, total } }: RolloutView) =>
  gauge(finished + awaitingGroup, total);

export function rolloutsPage(): Page {
  const element = h('div');
  const rowOf = (view: RolloutView) => [
    h(
      'span',
      { class: 'name' },
      link(`rollout/${view.rolloutId}`, view.name ?? view.rolloutId),
      view.retryOf && ' (retry)',
    ),
    stateBadge(view.state),
    endedOf(view),
    rounded(view.progress.meanReward),
    h('span', { class: 'name' }, view.policy),
    when(view.createdAt),
  ];
  const headings = ['Rollout', 'State', 'Episodes', 'Mean reward', 'Policy', 'Started'];
  return {
    element,
    title: 'Rollouts',
    async refresh() {
      const views = await list<RolloutView>('/rollouts', maxListed);
      showIfChanged(element, views, () => [
        h('h1', {}, 'Rollouts'),
        table('Rollouts', headings, views.map(rowOf), 'None yet. “coppice rollout” starts one.'),
      ]);
    },
  };
}

function distribution({ rewards, withoutReward }: RolloutReport): HTMLElement {
  const bars = rewards.map(({ from, to, episodes }) => ({
    label: from === to ? rounded(from) : `${rounded(from)} to ${rounded(to)}`,
    episodes,
  }));
  if (withoutReward > 0) bars.push({ label: 'none', episodes: withoutReward });
  const total = bars.reduce((sum, { episodes }) => sum + episodes, 0);
  const rows = bars.map(({ label, episodes }) => [label, gauge(episodes, total)]);
  return table('Rewards', ['Reward', 'Episodes'], rows, 'No episode has ended.');
}

function actionsOf(view: RolloutView, { kept }: RolloutReport, refresh: () => Promise<void>): HTMLElement {
  const { rolloutId, state, endedAt } = view;
  const send = (verb: string) => post(`/rollouts/${rolloutId}/${verb}`).then(refresh);
  const cancel = () => confirm('Cancel this rollout? This cannot be undone.') && send('cancel');
  return row(
    state === 'running' && button('Pause', () => send('pause'), { 'data-key': 'toggle', busyLabel: 'Pausing…' }),
    state === 'paused' && button('Resume', () => send('resume'), { 'data-key': 'toggle', busyLabel: 'Resuming…' }),
    (state === 'running' || state === 'paused') && button('Cancel', cancel, { class: 'danger' }),
    endedAt !== null && button('Retry…', () => openRetry(rolloutId)),
    endedAt !== null && kept > 0 && button('Regrade…', () => openRegrade(rolloutId)),
    button('Compare…', () => openCompare(rolloutId)),
  );
}

function storageText({ checkpointBytes, stepBytes, isEstimate }: RolloutStorage): string {
  return `${isEstimate ? 'about ' : ''}${sizeText(checkpointBytes)} of checkpoints, ${sizeText(stepBytes)} of steps`;
}

function factsOf(view: RolloutView, report: RolloutReport, episodes: EpisodeTable, held: HTMLElement): HTMLElement {
  const { rolloutId, progress, retryOf, regradedAt } = view;
  const { running, settingUp, building } = progress;
  const outcomes = Object.entries(progress.outcomes).filter(([, count]) => count > 0);
  const narrow = (label: string, only: 'open' | 'flat' | 'warned') =>
    button(label, () => episodes.showOnly(only), { class: 'link', 'data-key': only });
  const others = [
    settingUp > 0 && counted(settingUp, 'set-up'),
    building > 0 && `${counted(building, 'task')} to build`,
  ];
  const underWay = h(
    'span',
    {},
    narrow(counted(running, 'episode'), 'open'),
    ...others.map((text) => text && `, ${text}`),
  );
  const flat = `${report.groupsWithNoSpread.toLocaleString('en')} of ${counted(report.groups, 'group')}`;
  return facts([
    ['State', stateBadge(view.state)],
    ['Policy', view.policy],
    ['Retry of', retryOf && link(`rollout/${retryOf}`, retryOf)],
    ['Episodes', endedOf(view)],
    ['Under way', view.endedAt === null && underWay],
    [
      'Outcomes',
      outcomes.map(([name, count]) => `${count.toLocaleString('en')} ${outcomeLabels[name as Outcome]}`).join(', '),
    ],
    ['Repeated attempts', progress.retries > 0 && progress.retries],
    [
      'Mean reward',
      progress.groupsFinished === 0
        ? 'no group has finished'
        : h('span', {}, rounded(progress.meanReward), ...(regradedAt ? [', regraded ', when(regradedAt)] : [])),
    ],
    ['No spread', view.groupSize > 1 && report.groups > 0 && narrow(flat, 'flat')],
    ['Warnings', report.withWarning > 0 && narrow(`on ${counted(report.withWarning, 'reward')}`, 'warned')],
    [
      'Kept',
      report.firstExpiry &&
        h(
          'span',
          {},
          report.kept === 1 ? '1 episode, which expires ' : `${counted(report.kept, 'episode')}; the first expires `,
          when(report.firstExpiry),
        ),
    ],
    ['Holds', held],
    ['Workflow', workflowLink(`rollout-${rolloutId}`)],
  ]);
}

export function rolloutPage({ id: rolloutId, query }: Address): Page {
  const summary = h('div');
  const episodes = new EpisodeTable(query, rolloutId);
  const listing = h('section', { hidden: '' }, h('h2', {}, 'Episodes'), episodes.element);
  const held = h('span');
  const measure = async (): Promise<void> => {
    const text = storageText(await get<RolloutStorage>(`/rollouts/${rolloutId}/storage`));
    showIfChanged(held, text, () => [text]);
  };
  held.append(button('Measure', measure, { class: 'link', busyLabel: 'Measuring…' }));

  const draw = (view: RolloutView, report: RolloutReport): Child[] => [
    h('div', { class: 'row title' }, h('h1', {}, page.title), actionsOf(view, report, refresh)),
    view.error !== undefined && h('div', { class: 'note bad' }, h('strong', {}, 'It failed'), printed(view.error)),
    view.warning !== undefined && h('p', { class: 'note' }, view.warning),
    h('div', { class: 'columns' }, factsOf(view, report, episodes, held), distribution(report)),
  ];

  async function refresh(): Promise<void> {
    const [view, report] = await Promise.all([
      get<RolloutView>(`/rollouts/${rolloutId}`),
      get<RolloutReport>(`/rollouts/${rolloutId}/report`),
      episodes.refresh(),
    ]);
    page.title = `Rollout ${view.name ?? rolloutId}`;
    listing.hidden = false;
    showIfChanged(summary, [view, report], () => draw(view, report));
  }
  const page = { element: h('div', {}, summary, listing), title: 'Rollout', refresh };
  return page;
}
