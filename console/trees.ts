import type { Level, NodeView, TreeNode, TreeView } from '../domain/http/views.js';
import { type Address, amendAddress } from './address.js';
import { button, type Child, facts, h, link, type Page, quiet, row, showIfChanged, table } from './dom.js';
import { Graph, type GraphNode } from './graph.js';
import { call, get, list, workflowLink } from './server.js';
import { counted, dateText, rounded, spanText, stateBadge, when } from './wording.js';

const maxListed = 2000;
/** So that what a person has just forked or resumed does not end before they can use it. */
const leastSeconds = 60;

const levelLabels: Readonly<Record<Level, string>> = {
  held: "only in its host's memory",
  local: "only on its host's disk",
  durable: 'in the store',
  lost: 'lost',
  unknown: 'and its host does not say where it is',
};

export function treesPage(): Page {
  const element = h('div');
  const draw = (sandboxes: readonly NodeView[]): Child[] => {
    const trees = new Map<string, NodeView[]>();
    for (const sandbox of sandboxes) trees.set(sandbox.rootId, [...(trees.get(sandbox.rootId) ?? []), sandbox]);
    const rows = [...trees].map(([rootId, members]) => [
      link(`tree/${rootId}`, rootId),
      members[0]?.templateName ?? members[0]?.templateId,
      members.filter(({ state }) => state !== 'paused').length,
      members.filter(({ state }) => state === 'paused').length,
      h(
        'span',
        { class: 'prose' },
        Object.entries(members.at(-1)?.metadata ?? {})
          .map((pair) => pair.join('='))
          .join(' ')
          .slice(0, 120),
      ),
    ]);
    const headings = ['Root', 'Template', 'Running', 'Paused', 'Metadata'];
    return [
      h('h1', {}, 'Fork trees'),
      table('Fork trees', headings, rows, 'No sandbox is alive. “coppice sandbox create” makes one.'),
      sandboxes.length >= maxListed && quiet(`These are of the newest ${maxListed} sandboxes.`),
    ];
  };
  return {
    element,
    title: 'Fork trees',
    async refresh() {
      const sandboxes = await list<NodeView>('/sandboxes', maxListed);
      showIfChanged(element, sandboxes, () => draw(sandboxes));
    },
  };
}

/** A fork's id is too long for a node. Siblings differ only at its end. */
const shortened = (id: string): string => (id.length > 20 ? `${id.slice(0, 8)}…${id.slice(-8)}` : id);

function graphNodeOf({ sandboxId, parentId, state, hostId, level, reward }: TreeNode): GraphNode {
  return {
    id: sandboxId,
    parentId,
    title: typeof reward === 'number' ? `…${sandboxId.slice(-8)} · reward ${rounded(reward)}` : shortened(sandboxId),
    details: [state, hostId?.slice(0, 14), level].filter(Boolean).join(' · '),
    look: state,
  };
}

function actionsOf({ sandboxId, state, endsAt, endedAt, resumeSeconds }: TreeNode, act: Act): HTMLElement {
  const path = `/sandboxes/${sandboxId}`;
  const fork = async (): Promise<void> => {
    const timeout = Math.max(leastSeconds, Math.ceil((Date.parse(endsAt ?? '') - Date.now()) / 1000));
    const [child] = await call<{ error?: { message: string } }[]>('POST', `${path}/fork`, { timeout });
    if (child?.error) throw new Error(child.error.message);
  };
  const resume = () => call('POST', `${path}/connect`, { timeout: Math.max(leastSeconds, resumeSeconds ?? 0) });
  const kill = () => confirm(`Kill ${sandboxId}? This cannot be undone.`) && act('Killing', () => call('DELETE', path));
  return row(
    state === 'running' && button('Fork', () => act('Forking', fork)),
    state === 'running' &&
      button('Pause', () => act('Pausing', () => call('POST', `${path}/pause`)), { 'data-key': 'toggle' }),
    state === 'paused' && button('Resume', () => act('Resuming', resume), { 'data-key': 'toggle' }),
    endedAt === null && button('Kill', kill, { class: 'danger' }),
  );
}

type Act = (what: string, work: () => Promise<unknown>) => Promise<void>;

function details(node: TreeNode, act: Act): Child[] {
  const { sandboxId, state, metadata, level, checkpointAt, resumeSeconds, endsAt, endedAt } = node;
  const episodeId = metadata['coppice.episodeId'];
  return [
    h('h2', {}, sandboxId),
    actionsOf(node, act),
    facts([
      ['State', stateBadge(state)],
      ['Reason', node.reason],
      ['Host', node.hostId],
      ['Created', when(node.createdAt)],
      ['Ends', endsAt && h('span', {}, when(endsAt), h('div', { class: 'quiet' }, dateText(endsAt)))],
      [
        'Time left',
        resumeSeconds !== null && `${spanText(1000 * Math.max(leastSeconds, resumeSeconds))}, once it is resumed`,
      ],
      ['Ended', endedAt && when(endedAt)],
      ['Checkpoint', level && checkpointAt && h('span', {}, 'taken ', when(checkpointAt), `, ${levelLabels[level]}`)],
      ['Recoveries', node.recoveryCount],
      ['Reward', typeof node.reward === 'number' ? rounded(node.reward) : null],
      ['Template', node.templateName ?? node.templateId],
      ['Workflow', workflowLink(node.workflowId)],
      ['Episode', episodeId && link(`episode/${encodeURIComponent(episodeId)}`, 'Read its steps')],
    ]),
    Object.keys(metadata).length > 0 && h('h2', {}, 'Metadata'),
    facts(Object.entries(metadata)),
  ];
}

export function treePage({ id: sandboxId }: Address): Page {
  let nodes: readonly TreeNode[] = [];
  let selectedId = sandboxId;
  const heading = h('h1');
  const counts = quiet();
  const panel = h('aside', { 'aria-label': 'Selected sandbox' });
  const status = h('span', { role: 'status', class: 'quiet' });
  const search = h('input', { type: 'search', placeholder: 'Find by id or metadata', 'aria-label': 'Find' });

  const act: Act = async (what, work) => {
    status.textContent = `${what} ${selectedId}…`;
    try {
      await work();
      await refresh();
    } finally {
      status.textContent = '';
    }
  };
  const draw = (): void => {
    graph.update(nodes.map(graphNodeOf), selectedId);
    const node = nodes.find((each) => each.sandboxId === selectedId);
    showIfChanged(panel, node, () => (node ? details(node, act) : []));
  };
  const select = (id: string): void => {
    selectedId = id;
    amendAddress({}, id);
    draw();
  };
  const graph = new Graph('Fork tree', select);

  async function refresh(): Promise<void> {
    const isFirst = nodes.length === 0;
    const tree = await get<TreeView>(`/sandboxes/${sandboxId}/tree?details=true`);
    nodes = tree.nodes;
    const alive = nodes.filter(({ endedAt }) => endedAt === null).length;
    page.title = `Tree of ${tree.rootId}`;
    heading.textContent = page.title;
    counts.textContent = `${counted(nodes.length, 'sandbox', 'sandboxes')}, ${alive} alive`;
    draw();
    if (isFirst) graph.reveal(selectedId);
  }

  search.addEventListener('input', () => {
    const sought = search.value.trim().toLowerCase();
    const matches = (node: TreeNode): boolean =>
      [node.sandboxId, ...Object.values(node.metadata)].some((text) => text.toLowerCase().includes(sought));
    const found = sought === '' ? [] : nodes.filter(matches);
    const count = found.length === 0 ? 'No sandbox matches' : counted(found.length, 'match', 'matches');
    status.textContent = sought === '' ? '' : count;
    if (found[0]) select(found[0].sandboxId);
    graph.reveal(selectedId);
  });
  const element = h(
    'div',
    {},
    heading,
    counts,
    graph.tools(search, status),
    h('div', { class: 'split' }, graph.element, panel),
  );
  const page = { element, title: 'Tree', refresh };
  return page;
}
