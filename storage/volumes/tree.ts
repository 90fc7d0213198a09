/** A sorted map, as a B-tree that is copied on write. The id of a root therefore names a whole version. */
import { LRUCache } from 'lru-cache';
import { mapLimited } from '../../domain/async.js';
import { CoppiceError } from '../../domain/errors.js';
import type { VolumeObjects } from './objects.js';

const format = 1;

export type Pair = readonly [key: string, value: unknown];
/** A child's first key, and its id. */
type Link = readonly [key: string, id: string];
type Node = { readonly pairs: readonly Pair[] } | { readonly links: readonly Link[] };

/** Ids are unique among all volumes. */
const parsedNodes = new LRUCache<string, Node>({ max: 4096 });

export const byKey = ([a]: Pair, [b]: Pair): number => Number(a > b) - Number(a < b);

/** Which child holds that key, or would. */
const placeAmong = (links: readonly Link[], wanted: string): number =>
  Math.max(
    0,
    links.findLastIndex(([key]) => key <= wanted),
  );

export class Tree {
  constructor(
    private readonly objects: VolumeObjects,
    private readonly fanOut = 128,
  ) {}

  async #read(id: string): Promise<Node> {
    const known = parsedNodes.get(id);
    if (known) return known;
    const node = JSON.parse(String(await this.objects.get(id))) as Node & { format: number };
    if (node.format !== format) throw new CoppiceError('Corrupt', 'The volume was written by a newer release');
    parsedNodes.set(id, node);
    return node;
  }

  async #write(node: Node): Promise<string> {
    const id = await this.objects.put(Buffer.from(JSON.stringify({ format, ...node })));
    parsedNodes.set(id, node);
    return id;
  }

  /** As few nodes as hold them, of even size. */
  #split<Item extends Pair>(items: readonly Item[], nodeOf: (part: Item[]) => Node): Promise<Link[]> {
    const count = Math.ceil(items.length / this.fanOut);
    const edge = (at: number): number => Math.floor((at * items.length) / count);
    const parts = Array.from({ length: count }, (_, at) => items.slice(edge(at), edge(at + 1)));
    return mapLimited(parts, 8, async (part) => [part[0]?.[0] ?? '', await this.#write(nodeOf(part))] as const);
  }

  empty(): Promise<string> {
    return this.#write({ pairs: [] });
  }

  async get(root: string, wanted: string): Promise<unknown> {
    const node = await this.#read(root);
    if ('pairs' in node) return node.pairs.find(([key]) => key === wanted)?.[1];
    return this.get(node.links[placeAmong(node.links, wanted)]?.[1] ?? '', wanted);
  }

  /** In order, those whose keys come after `after`. */
  async *scan(root: string, after: string): AsyncGenerator<Pair, void> {
    const node = await this.#read(root);
    if ('pairs' in node) yield* node.pairs.filter(([key]) => key > after);
    else for (const [, id] of node.links.slice(placeAmong(node.links, after))) yield* this.scan(id, after);
  }

  /** Gives the new root. A value of undefined deletes its key. */
  async change(root: string, changes: ReadonlyMap<string, unknown>): Promise<string> {
    let links = await this.#change(root, [...changes].sort(byKey));
    while (links.length > 1) links = await this.#split(links, (part) => ({ links: part }));
    return links[0]?.[1] ?? this.empty();
  }

  /** Gives what takes the node's place: no node, one, or several. */
  async #change(id: string, changes: readonly Pair[]): Promise<Link[]> {
    const node = await this.#read(id);
    if ('pairs' in node) {
      const pairs = [...new Map([...node.pairs, ...changes])].filter(([, value]) => value !== undefined);
      return this.#split(pairs.sort(byKey), (part) => ({ pairs: part }));
    }
    const shares = node.links.map((link) => ({ link, own: [] as Pair[] }));
    for (const change of changes) shares[placeAmong(node.links, change[0])]?.own.push(change);
    const links = (
      await mapLimited(shares, 4, async ({ link, own }) => (own.length > 0 ? this.#change(link[1], own) : [link]))
    ).flat();
    return links.length > 1 ? this.#split(links, (part) => ({ links: part })) : links;
  }

  /** Adds the ids of its nodes to `seen`, and tells `visit` the pairs of those that were not in it. */
  async walk(root: string, seen: Set<string>, visit: (pair: Pair) => void): Promise<void> {
    if (seen.has(root)) return;
    seen.add(root);
    const node = await this.#read(root);
    if ('pairs' in node) node.pairs.forEach(visit);
    else await mapLimited(node.links, 4, ([, id]) => this.walk(id, seen, visit));
  }
}

/** A version with changes that are not stored yet. */
export class Draft {
  readonly changes: Map<string, unknown>;

  constructor(
    private readonly tree: Tree,
    private readonly root: string,
    changes: Iterable<Pair> = [],
  ) {
    this.changes = new Map(changes);
  }

  copy(): Draft {
    return new Draft(this.tree, this.root, this.changes);
  }

  get(key: string): Promise<unknown> {
    return this.changes.has(key) ? Promise.resolve(this.changes.get(key)) : this.tree.get(this.root, key);
  }

  /** In order, the first `limit` whose keys start with `prefix` and go on beyond `after`. Keys come without the prefix. */
  async list(prefix: string, after = '', limit = Infinity): Promise<Pair[]> {
    const isWanted = (key: string): boolean => key.startsWith(prefix) && key > prefix + after;
    const pairs = [...this.changes].filter(([key, value]) => value !== undefined && isWanted(key)) as Pair[];
    let stored = 0;
    for await (const pair of this.tree.scan(this.root, prefix + after)) {
      if (!isWanted(pair[0]) || stored === limit) break;
      if (this.changes.has(pair[0])) continue;
      pairs.push(pair);
      stored++;
    }
    return pairs
      .sort(byKey)
      .slice(0, limit)
      .map(([key, value]) => [key.slice(prefix.length), value]);
  }
}
