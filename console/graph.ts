import type { TreeNode } from '../domain/http/views.js';
import { rounded, svg } from './dom.js';

const nodeSize = { width: 196, height: 38 };
const pitch = { x: 236, y: 48 };
const margin = 14;

/** Each leaf has a row, and a parent is level with its first child, so that the root is always at the top left. */
function layOut(nodes: readonly TreeNode[]): Map<string, { x: number; y: number }> {
  const byId = new Map(nodes.map((node) => [node.sandboxId, node]));
  const places = new Map<string, { x: number; y: number }>();
  const stack = nodes
    .filter((node) => !byId.has(node.parentId ?? ''))
    .map((node) => ({ node, depth: 0 }))
    .reverse();
  let row = 0;
  for (let next = stack.pop(); next; next = stack.pop()) {
    const { node, depth } = next;
    places.set(node.sandboxId, { x: margin + depth * pitch.x, y: margin + row * pitch.y });
    if (node.childIds.length === 0) row++;
    for (const child of node.childIds.toReversed().flatMap((id) => byId.get(id) ?? [])) {
      stack.push({ node: child, depth: depth + 1 });
    }
  }
  return places;
}

function linesOf({ sandboxId, state, hostId, level, reward }: TreeNode): [string, string] {
  const details = [state, hostId?.slice(0, 14), level].filter(Boolean).join(' · ');
  return [typeof reward === 'number' ? `…${sandboxId.slice(-8)}  reward ${rounded(reward)}` : sandboxId, details];
}

/** A fork tree. An update touches only the nodes that have changed. */
export class Graph {
  readonly #edges = svg('path', { class: 'edges' });
  readonly element = svg('svg', { 'aria-label': 'Fork tree' }, this.#edges);
  readonly #drawn = new Map<string, { group: SVGGElement; look: string }>();
  #size = { width: 1, height: 1 };
  #scale = 1;

  constructor(onSelect: (sandboxId: string) => void) {
    const select = (event: Event): void => {
      const sandboxId = (event.target as Element).closest('.node')?.getAttribute('data-id');
      if (sandboxId) onSelect(sandboxId);
    };
    this.element.addEventListener('click', select);
    this.element.addEventListener('keydown', (event) => event.key === 'Enter' && select(event));
  }

  zoom(factor: number): void {
    this.#scale = Math.min(2, Math.max(0.02, this.#scale * factor));
    const { width, height } = this.#size;
    this.element.setAttribute('viewBox', `0 0 ${width} ${height}`);
    this.element.setAttribute('width', String(width * this.#scale));
    this.element.setAttribute('height', String(height * this.#scale));
  }

  reveal(sandboxId: string): void {
    this.#drawn.get(sandboxId)?.group.scrollIntoView({ block: 'nearest', inline: 'nearest' });
  }

  update(nodes: readonly TreeNode[], selectedId: string): void {
    const places = layOut(nodes);
    const edges: string[] = [];
    this.#size = { width: 1, height: 1 };
    for (const node of nodes) {
      const { x, y } = places.get(node.sandboxId) ?? { x: 0, y: 0 };
      const from = places.get(node.parentId ?? '');
      const middle = nodeSize.height / 2;
      if (from) edges.push(`M${from.x + nodeSize.width} ${from.y + middle}H${x - 20}V${y + middle}H${x}`);
      this.#size = {
        width: Math.max(this.#size.width, x + nodeSize.width + margin),
        height: Math.max(this.#size.height, y + nodeSize.height + margin),
      };
      this.#draw(node, `translate(${x} ${y})`, node.sandboxId === selectedId);
    }
    this.#edges.setAttribute('d', edges.join(''));
    this.zoom(1);
  }

  #draw(node: TreeNode, transform: string, isSelected: boolean): void {
    const [title, details] = linesOf(node);
    const look = [title, details, transform, isSelected].join();
    const known = this.#drawn.get(node.sandboxId);
    if (known?.look === look) return;
    const group =
      known?.group ?? this.element.appendChild(svg('g', { 'data-id': node.sandboxId, role: 'button', tabindex: 0 }));
    group.setAttribute('class', `node ${node.state}${isSelected ? ' selected' : ''}`);
    group.setAttribute('transform', transform);
    const texts = [svg('text', { x: 24, y: 16 }, title), svg('text', { x: 24, y: 30 }, details)];
    group.replaceChildren(svg('rect', { ...nodeSize, rx: 6 }), svg('circle', { cx: 13, cy: 19, r: 4 }), ...texts);
    this.#drawn.set(node.sandboxId, { group, look });
  }
}
