import type { EpisodeSummary } from '../domain/rl/summaries.js';
import { type Address, amendAddress } from './address.js';
import {
  button,
  type Child,
  field,
  h,
  link,
  type Page,
  quiet,
  row,
  select,
  showIfChanged,
  showProblem,
  table,
} from './dom.js';
import { send } from './server.js';
import { counted, memberName, outcomeLabels, readable, rewardBadge, rounded, stateBadge, when } from './wording.js';

const rowsPerPage = 50;

/** Each has its label, and what it adds to the API's query. */
const views = {
  failed: ['Reward under 1, or none', { failed: 'true' }],
  passed: ['Reward of 1 or more', { failed: 'false' }],
  flat: ['Groups with no spread', { noSpread: 'true' }],
  warned: ['Rewards with a warning', { warned: 'true' }],
  open: ['Under way', { open: 'true' }],
} as const;

function rewardCell({ outcome, reward, earlierRewards }: EpisodeSummary): Child {
  const was = earlierRewards && h('span', { class: 'quiet' }, ` was ${rounded(earlierRewards[0])}`);
  return outcome !== null && h('span', {}, rewardBadge(reward), was);
}

function rowOf(episode: EpisodeSummary): Child[] {
  const { episodeId, rolloutId, task, group, member, state, outcome, steps, error, warning, createdAt } = episode;
  const name = group === undefined ? episodeId : memberName(group, member);
  const hasBegun = steps !== null || outcome === null;
  return [
    hasBegun ? link(`episode/${episodeId}`, name) : name,
    h('span', { class: 'name', title: task }, task),
    rewardCell(episode),
    outcome === null ? stateBadge(state) : outcomeLabels[outcome],
    steps ?? '–',
    group === undefined
      ? createdAt && when(createdAt)
      : link(`branches/${rolloutId ?? ''}?group=${group}`, `Group ${group}`),
    h('span', { class: 'prose' }, readable(error ?? warning ?? '').slice(0, 160)),
  ];
}

/** The server filters and sorts, and the page holds only the rows that it shows. */
export class EpisodeTable {
  readonly element: HTMLElement;
  readonly #rows = h('div');
  readonly #count = h('span', { role: 'status', class: 'quiet' });
  readonly #choices: Record<'search' | 'outcome' | 'show' | 'sort' | 'order', string>;
  readonly #show: HTMLSelectElement;
  /** Of each page up to the one that is shown. */
  #tokens = [''];
  #latestAsk = 0;

  constructor(
    query: URLSearchParams,
    private readonly rolloutId?: string,
  ) {
    const given = (name: string): string => query.get(name) ?? '';
    this.#choices = {
      search: given('search'),
      outcome: given('outcome'),
      show: given('show'),
      sort: given('sort'),
      order: given('order'),
    };
    const search = h('input', { type: 'search', value: given('search') });
    const outcome = select([['', 'Any'], ...Object.entries(outcomeLabels)], given('outcome'));
    const offered = Object.entries(views).filter(([name]) => rolloutId !== undefined || name !== 'flat');
    this.#show = select([['', 'All'], ...offered.map(([name, [label]]) => [name, label] as const)], given('show'));
    for (const [name, input] of Object.entries({ search, outcome, show: this.#show })) {
      input.addEventListener('input', () => void this.#choose({ [name]: input.value }).catch(showProblem));
    }
    const filters = row(field('Task or id', search), field('Outcome', outcome), field('Show', this.#show), this.#count);
    filters.classList.add('filters');
    this.element = h('div', {}, filters, this.#rows);
  }

  showOnly(view: keyof typeof views): Promise<void> {
    this.#show.value = view;
    this.#show.focus();
    return this.#choose({ show: view });
  }

  #choose(changes: Record<string, string>): Promise<void> {
    Object.assign(this.#choices, changes);
    amendAddress(changes);
    return this.#turnTo(['']);
  }

  #turnTo(tokens: string[]): Promise<void> {
    this.#tokens = tokens;
    return this.refresh();
  }

  #heading(label: string, by: string): HTMLTableCellElement {
    const { sort, order } = this.#choices;
    const isSorted = sort === by;
    const direction = order === 'desc' ? 'descending' : 'ascending';
    const sortBy = () => this.#choose({ sort: by, order: isSorted && order !== 'desc' ? 'desc' : 'asc' });
    return h(
      'th',
      { scope: 'col', 'aria-sort': isSorted ? direction : 'none' },
      button(label, sortBy, { class: 'sorts' }),
    );
  }

  #draw(episodes: readonly EpisodeSummary[], nextToken: string | null, isFiltered: boolean): Child[] {
    const tokens = this.#tokens;
    const headings = [
      this.#heading('Episode', 'start'),
      this.#heading('Task', 'task'),
      this.#heading('Reward', 'reward'),
      this.#heading('Outcome', 'outcome'),
      this.#heading('Steps', 'steps'),
      this.rolloutId === undefined ? 'Started' : 'Tree',
      'Note',
    ];
    return [
      table('Episodes', headings, episodes.map(rowOf), isFiltered ? 'No episode matches.' : 'No episode has begun.'),
      (nextToken !== null || tokens.length > 1) &&
        row(
          tokens.length > 1 && button('Previous', () => this.#turnTo(tokens.slice(0, -1))),
          nextToken !== null && button('Next', () => this.#turnTo([...tokens, nextToken])),
          quiet(`Page ${tokens.length}`),
        ),
    ];
  }

  async refresh(): Promise<void> {
    const ask = ++this.#latestAsk;
    const { show, ...choices } = this.#choices;
    const filter = Object.hasOwn(views, show) ? views[show as keyof typeof views][1] : {};
    const all = {
      ...choices,
      ...filter,
      rollout: this.rolloutId ?? '',
      limit: `${rowsPerPage}`,
      nextToken: this.#tokens.at(-1) ?? '',
    };
    const query = new URLSearchParams(Object.entries(all).filter(([, value]) => value !== '')).toString();
    const { value, headers } = await send('GET', `/coppice/v1/episodes?${query}`);
    if (ask !== this.#latestAsk) return;
    const unreadable = Number(headers.get('x-unreadable-groups'));
    const damage = unreadable > 0 ? `; the results of ${counted(unreadable, 'group')} cannot be read` : '';
    const count = counted(Number(headers.get('x-total-count')), 'episode') + damage;
    if (this.#count.textContent !== count) this.#count.textContent = count;
    const nextToken = headers.get('x-next-token');
    const isFiltered = show + choices.search + choices.outcome !== '';
    showIfChanged(this.#rows, [value, query, nextToken], () =>
      this.#draw(value as EpisodeSummary[], nextToken, isFiltered),
    );
  }
}

export function episodesPage({ query }: Address): Page {
  const episodes = new EpisodeTable(query);
  return {
    element: h('div', {}, h('h1', {}, 'Episodes'), episodes.element),
    title: 'Episodes',
    refresh: () => episodes.refresh(),
  };
}
