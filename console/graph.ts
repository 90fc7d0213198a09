import { button, h, row, svg } from './dom.js';

export interface GraphNode {
  readonly id: string;
  readonly parentId: string | null;
  readonly title: string;
  readonly details: string;
  /** A class, which gives its colour. */
  readonly look: string;
}

const nodeSize = { width: 204, height: 42 };
const pitch = { x: 228, y: 52 };
const margin = 14;

/** Each leaf has a row, and a parent is level with its first child, so that the root is always at the top left. */
function layOut(nodes: readonly GraphNode[]): Map<string, { x: number; y: number }> {
  const children = new Map(nodes.map(({ id }): [string, GraphNode[]] => [id, []]));
  for (const node of nodes) children.get(node.parentId ?? '')?.push(node);
  const places = new Map<string, { x: number; y: number }>();
  const stack = nodes
    .filter((node) => !children.has(node.parentId ?? ''))
    .map((node) => ({ node, depth: 0 }))
    .reverse();
  let line = 0;
  for (let next = stack.pop(); next; next = stack.pop()) {
    const { node, depth } = next;
    const below = children.get(node.id) ?? [];
    places.set(node.id, { x: margin + depth * pitch.x, y: margin + line * pitch.y });
    if (below.length === 0) line++;
    for (const child of below.toReversed()) stack.push({ node: child, depth: depth + 1 });
  }
  return places;
}

/** A tree. An update touches only the nodes that have changed. It is one stop for Tab, and the arrow keys move within it. */
export class Graph {
  readonly #edges = svg('path', { class: 'edges' });
  readonly #picture: SVGSVGElement;
  readonly element: HTMLElement;
  readonly #drawn = new Map<string, { group: SVGGElement; look: string }>();
  #nodes: readonly GraphNode[] = [];
  #places = layOut([]);
  #size = { width: 1, height: 1 };
  #scale = 1;

  constructor(label: string, onSelect: (id: string) => void) {
    this.#picture = svg('svg', { role: 'group', 'aria-label': label }, this.#edges);
    this.element = h('div', { class: 'canvas' }, this.#picture);
    const idOf = ({ target }: Event) => (target as Element).closest('.node')?.getAttribute('data-id');
    this.#picture.addEventListener('click', (event) => {
      const id = idOf(event);
      if (id) onSelect(id);
    });
    this.#picture.addEventListener('keydown', (event) => {
      const id = this.#neighbourOf(idOf(event) ?? '', event.key);
      if (id === undefined) return;
      event.preventDefault();
      onSelect(id);
      this.#drawn.get(id)?.group.focus();
    });
  }

  tools(...more: HTMLElement[]): HTMLElement {
    return row(
      button('Zoom out', () => this.#zoom(2 / 3)),
      button('Zoom in', () => this.#zoom(1.5)),
      ...more,
    );
  }

  #neighbourOf(id: string, key: string): string | undefined {
    const inOrder = [...this.#places.keys()];
    const at = inOrder.indexOf(id);
    const parentId = this.#nodes.find((node) => node.id === id)?.parentId ?? '';
    return {
      ArrowUp: inOrder[at - 1],
      ArrowDown: inOrder[at + 1],
      ArrowLeft: this.#places.has(parentId) ? parentId : undefined,
      ArrowRight: this.#nodes.find((node) => node.parentId === id)?.id,
    }[key];
  }

  #zoom(factor: number): void {
    this.#scale = Math.min(2, Math.max(0.02, this.#scale * factor));
    const { width, height } = this.#size;
    this.#picture.setAttribute('viewBox', `0 0 ${width} ${height}`);
    this.#picture.setAttribute('width', String(width * this.#scale));
    this.#picture.setAttribute('height', String(height * this.#scale));
  }

  reveal(id: string): void {
    this.#drawn.get(id)?.group.scrollIntoView({ block: 'nearest', inline: 'nearest' });
  }

  update(nodes: readonly GraphNode[], selectedId: string): void {
    const places = layOut(nodes);
    const edges: string[] = [];
    this.#nodes = nodes;
    this.#places = places;
    this.#size = { width: 1, height: 1 };
    for (const [id, { group }] of this.#drawn) {
      if (places.has(id)) continue;
      group.remove();
      this.#drawn.delete(id);
    }
    for (const node of nodes) {
      const { x, y } = places.get(node.id) ?? { x: 0, y: 0 };
      const from = places.get(node.parentId ?? '');
      const middle = nodeSize.height / 2;
      if (from) edges.push(`M${from.x + nodeSize.width} ${from.y + middle}H${x - 12}V${y + middle}H${x}`);
      this.#size = {
        width: Math.max(this.#size.width, x + nodeSize.width + margin),
        height: Math.max(this.#size.height, y + nodeSize.height + margin),
      };
      this.#draw(node, `translate(${x} ${y})`, node.id === selectedId);
    }
    this.#edges.setAttribute('d', edges.join(''));
    this.#zoom(1);
  }

  #draw({ id, title, details, look: kind }: GraphNode, transform: string, isSelected: boolean): void {
    const look = [title, details, kind, transform, isSelected].join();
    const known = this.#drawn.get(id);
    if (known?.look === look) return;
    const group = known?.group ?? this.#picture.appendChild(svg('g', { 'data-id': id, role: 'button' }));
    group.setAttribute('class', `node ${kind}${isSelected ? ' selected' : ''}`);
    group.setAttribute('transform', transform);
    group.setAttribute('tabindex', isSelected ? '0' : '-1');
    group.setAttribute('aria-pressed', String(isSelected));
    const texts = [svg('text', { x: 24, y: 18 }, title), svg('text', { x: 24, y: 33 }, details)];
    group.replaceChildren(svg('rect', { ...nodeSize, rx: 6 }), svg('circle', { cx: 13, cy: 21, r: 4 }), ...texts);
    this.#drawn.set(id, { group, look });
  }
}
