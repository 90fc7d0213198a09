import type { EpisodeSummary } from '../domain/rl/summaries.js';
import { type Address, amendAddress } from './address.js';
import { type Child, facts, h, link, type Page, quiet, showIfChanged } from './dom.js';
import { Graph, type GraphNode } from './graph.js';
import { list } from './server.js';
import { counted, memberName, outcomeLabels, readable, rewardBadge, rewardTone, rounded } from './wording.js';

const maxLeaves = 2000;

/** A place that episodes have in common: the set-up, or the guest after a step of the episode that took it. */
interface Place {
  readonly episodeId: string;
  readonly step: number;
}

interface BranchNode extends GraphNode, Place {
  readonly leaf?: EpisodeSummary;
}

const idOf = ({ episodeId, step }: Place): string => (step === 0 ? 'set-up' : `${episodeId}-${step}`);

/** A branch may leave its parent at a step that the parent had inherited. */
function startOf(episode: EpisodeSummary, byId: ReadonlyMap<string, EpisodeSummary>): Place {
  let start = episode.parent ?? { episodeId: episode.episodeId, step: 0 };
  for (
    let above = byId.get(start.episodeId)?.parent;
    above && above.step >= start.step;
    above = byId.get(above.episodeId)?.parent
  ) {
    start = { episodeId: above.episodeId, step: start.step };
  }
  return byId.has(start.episodeId) ? start : { episodeId: episode.episodeId, step: 0 };
}

function leafNode(leaf: EpisodeSummary, parentId: string): BranchNode {
  const { episodeId, group, member, state, outcome, reward, steps } = leaf;
  const name = group === undefined ? `…${episodeId.slice(-8)}` : memberName(group, member);
  const details = [outcome === null ? state : outcomeLabels[outcome], steps !== null && counted(steps, 'step')];
  return {
    id: episodeId,
    parentId,
    episodeId,
    step: steps ?? 0,
    leaf,
    title: outcome === null ? name : `${name} · reward ${reward === null ? 'none' : rounded(reward)}`,
    details: details.filter(Boolean).join(' · '),
    look: outcome === null ? 'open' : rewardTone(reward),
  };
}

/** Each episode is a chain: from its start, through each step at which another leaves it, to its leaf. */
function nodesOf(episodes: readonly EpisodeSummary[]): BranchNode[] {
  const byId = new Map(episodes.map((episode) => [episode.episodeId, episode]));
  const starts = episodes.map((episode) => startOf(episode, byId));
  const places = new Map<string, Place & { parentId: string | null }>();
  places.set('set-up', { episodeId: episodes[0]?.episodeId ?? '', step: 0, parentId: null });
  const leaves = episodes.map((episode, at) => {
    const { episodeId } = episode;
    const steps = new Set(
      starts.filter((start) => start.episodeId === episodeId && start.step > 0).map(({ step }) => step),
    );
    let parentId = idOf(starts[at] ?? { episodeId, step: 0 });
    for (const step of [...steps].sort((a, b) => a - b)) {
      places.set(idOf({ episodeId, step }), { episodeId, step, parentId });
      parentId = idOf({ episodeId, step });
    }
    return leafNode(episode, parentId);
  });
  const below = new Map([...places.keys()].map((id): [string, (number | null)[]] => [id, []]));
  for (const { parentId, leaf } of leaves) {
    for (let id = parentId; id !== null; id = places.get(id)?.parentId ?? null) {
      below.get(id)?.push(leaf?.reward ?? null);
    }
  }
  const inner = [...places].map(([id, place]) => {
    const all = below.get(id) ?? [];
    const rewards = all.filter((reward) => reward !== null);
    const mean = rewards.length > 0 ? rewards.reduce((sum, reward) => sum + reward) / rewards.length : null;
    const details = `${counted(all.length, 'leaf', 'leaves')} · mean ${rounded(mean)}`;
    return { ...place, id, title: place.step === 0 ? 'Set-up' : `After step ${place.step}`, details, look: 'inner' };
  });
  return [...inner, ...leaves];
}

function details({ title, details: below, episodeId, step, leaf }: BranchNode): Child[] {
  if (!leaf) return [h('h2', {}, title), quiet(below), link(`episode/${episodeId}?step=${step}`, 'Read this step')];
  return [
    h('h2', {}, episodeId),
    facts([
      ['Reward', leaf.outcome && rewardBadge(leaf.reward)],
      ['Outcome', leaf.outcome ? outcomeLabels[leaf.outcome] : leaf.state],
      ['Steps', leaf.steps],
      ['Inherited', leaf.parent && counted(leaf.parent.step, 'step')],
      ['Note', readable(leaf.error ?? leaf.warning ?? '').slice(0, 400)],
    ]),
    (leaf.steps !== null || leaf.outcome === null) && link(`episode/${episodeId}`, 'Read its steps'),
  ];
}

/** Of a rollout's group if the address names one, and otherwise of an episode and all its branches. */
export function branchesPage({ id, query }: Address): Page {
  const group = query.get('group');
  const filter = group === null ? `root=${id}&order=asc` : `rollout=${id}&group=${encodeURIComponent(group)}`;
  const heading = h('div');
  const panel = h('aside', { 'aria-label': 'Selected node' });
  let nodes: readonly BranchNode[] = [];
  let selectedId = query.get('node') ?? 'set-up';
  const draw = (): void => {
    const node = nodes.find((each) => each.id === selectedId) ?? nodes[0];
    graph.update(nodes, node?.id ?? '');
    showIfChanged(panel, node, () => (node ? details(node) : [quiet('No episode has begun.')]));
  };
  const graph = new Graph('Tree of branches', (nodeId) => {
    selectedId = nodeId;
    amendAddress({ node: nodeId });
    draw();
  });
  const page: Page = {
    element: h('div', {}, heading, graph.tools(), h('div', { class: 'split' }, graph.element, panel)),
    title: 'Branches',
    async refresh() {
      const episodes = await list<EpisodeSummary>(`/episodes?${filter}`, maxLeaves);
      const isFirst = nodes.length === 0;
      nodes = episodes.length > 0 ? nodesOf(episodes) : [];
      page.title = `${group === null ? 'Branches' : `Group ${group}`}${episodes[0] ? ` of ${episodes[0].task}` : ''}`;
      showIfChanged(heading, page.title, () => [
        h('h1', {}, page.title),
        group !== null && h('p', {}, 'In rollout ', link(`rollout/${id}`, id)),
      ]);
      draw();
      if (isFirst) graph.reveal(selectedId);
    },
  };
  return page;
}
