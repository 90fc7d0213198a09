import type { NodeView, TreeNode, TreeView } from '../domain/http/views.js';
import { button, type Child, facts, h, link, type Page, rounded, showIfChanged, table } from './dom.js';
import { Graph } from './graph.js';
import { call, get, list, workflowLink } from './server.js';

const maxListed = 2000;
const grantedSeconds = 3600;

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
      JSON.stringify(members.at(-1)?.metadata).slice(0, 120),
    ]);
    return [
      h('h1', {}, 'Fork trees'),
      table(
        ['Root', 'Template', 'Running', 'Paused', 'Metadata'],
        rows,
        'No sandbox is alive. `coppice sandbox create` makes one.',
      ),
      sandboxes.length >= maxListed && h('p', { class: 'quiet' }, `These are of the newest ${maxListed} sandboxes.`),
    ];
  };
  return {
    element,
    async refresh() {
      const sandboxes = await list<NodeView>('/sandboxes', maxListed);
      showIfChanged(element, sandboxes, () => draw(sandboxes));
    },
  };
}

function details(node: TreeNode, refresh: () => Promise<void>): Child[] {
  const { sandboxId, state, metadata } = node;
  const path = `/sandboxes/${sandboxId}`;
  const action = (label: string, act: () => Promise<unknown>) => button(label, () => act().then(refresh));
  const fork = async (): Promise<void> => {
    const [child] = await call<{ error?: { message: string } }[]>('POST', `${path}/fork`, { timeout: grantedSeconds });
    if (child?.error) throw new Error(child.error.message);
  };
  const episodeId = metadata['coppice.episodeId'];
  return [
    h('h2', {}, sandboxId),
    h(
      'div',
      { class: 'row' },
      state === 'running' && action('Fork', fork),
      state === 'running' && action('Pause', () => call('POST', `${path}/pause`)),
      state === 'paused' && action('Resume', () => call('POST', `${path}/connect`, { timeout: grantedSeconds })),
      node.endedAt === null &&
        action('Kill', async () => confirm(`Kill ${sandboxId}? This cannot be undone.`) && call('DELETE', path)),
    ),
    facts([
      ['State', state],
      ['Reason', node.reason],
      ['Host', node.hostId],
      ['Checkpoint', node.level],
      ['Recoveries', node.recoveryCount],
      ['Reward', typeof node.reward === 'number' ? rounded(node.reward) : null],
      ['Template', node.templateName ?? node.templateId],
      ['Created', new Date(node.createdAt).toLocaleString()],
      ['Workflow', workflowLink(node.workflowId)],
      ['Episode', episodeId && link(`episode/${encodeURIComponent(episodeId)}`, 'Trajectory')],
    ]),
    Object.keys(metadata).length > 0 && h('h2', {}, 'Metadata'),
    facts(Object.entries(metadata)),
  ];
}

export function treePage(sandboxId: string): Page {
  let nodes: readonly TreeNode[] = [];
  let selectedId = sandboxId;
  const heading = h('h1');
  const panel = h('aside');
  const search = h('input', { type: 'search', placeholder: 'Find by id or metadata', 'aria-label': 'Find' });
  const select = (id: string): void => {
    selectedId = id;
    graph.update(nodes, selectedId);
    const node = nodes.find((each) => each.sandboxId === selectedId);
    showIfChanged(panel, node, () => (node ? details(node, refresh) : []));
  };
  const graph = new Graph(select);

  async function refresh(): Promise<void> {
    const isFirst = nodes.length === 0;
    const tree = await get<TreeView>(`/sandboxes/${sandboxId}/tree?details=true`);
    nodes = tree.nodes;
    const alive = nodes.filter(({ endedAt }) => endedAt === null).length;
    heading.textContent = `Tree of ${tree.rootId}: ${nodes.length} sandboxes, ${alive} alive`;
    select(selectedId);
    if (isFirst) graph.reveal(selectedId);
  }

  search.addEventListener('input', () => {
    const found = nodes.find((node) =>
      [node.sandboxId, ...Object.values(node.metadata)].some((text) => text.includes(search.value)),
    );
    if (found) select(found.sandboxId);
    graph.reveal(selectedId);
  });
  const tools = h(
    'div',
    { class: 'row' },
    button('Zoom out', () => graph.zoom(2 / 3)),
    button('Zoom in', () => graph.zoom(1.5)),
    search,
  );
  return {
    element: h(
      'div',
      {},
      heading,
      tools,
      h('div', { class: 'split' }, h('div', { class: 'canvas' }, graph.element), panel),
    ),
    refresh,
  };
}
