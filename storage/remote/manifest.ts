/**
 * A manifest has two levels: a root, and a table for each 256 MiB of an image that holds data. Tables map pages
 * straight to packs, and an unchanged one is shared with the parent's manifest. The root of a snapshot with a
 * working set also has what a cold start needs, in places where an older reader does not look. docs/formats.md has the
 * layout.
 */
import { z } from 'zod';
import { mapLimited } from '../../domain/async.js';
import { CoppiceError } from '../../domain/errors.js';
import { randomId, sha256 } from '../../domain/keys.js';
import { idSchema, machineSchema } from '../../domain/fleet/machine.js';
import type { KnownTables } from '../daemon/protocol.js';
import { unwrap, wrap } from '../envelope.js';
import {
  extentBytes,
  emptyMap,
  extentsIn,
  mapFromBytes,
  type PageMap,
  PageMapBuilder,
  pagesPerMb,
} from '../page-map.js';
import { hashSchema, layersOf, maxPackPages, type Snapshot, withWorkingSet } from '../snapshot-file.js';
import type { ObjectStore } from '../stores/object-store.js';
import { encodeWorkingSet } from '../working-set.js';
import { type StartRange, startRangesSchema } from './start-ranges.js';
import { decodeTableCopies, encodeTableCopies, maxCopiedExtents } from './table-copies.js';

const tablePages = 256 * pagesPerMb;
/** About 32 KiB, which every checkpoint stores anew. A template has one manifest, and may copy more. */
const maxCopiedExtentsIfInherited = 12_000;

export const manifestKey = (snapshotId: string): string => `manifests/${snapshotId}`;
export const tableKey = (tableId: string): string => `tables/${tableId}`;

const tableListSchema = z.array(z.object({ index: z.int().min(0), tableId: hashSchema }));
type TableList = z.infer<typeof tableListSchema>;

const rootSchema = z.object({
  snapshotId: idSchema,
  machine: machineSchema,
  takenAt: z.number(),
  memory: tableListSchema,
  disk: tableListSchema,
  /** Every pack that the tables name, so that the collector need not read them. */
  packs: z.array(hashSchema),
  /** Only saves time, so one that cannot be used is no error. */
  start: z
    .object({ format: z.literal(1), ranges: startRangesSchema })
    .optional()
    .catch(undefined),
});
export type ManifestRoot = z.infer<typeof rootSchema> & {
  readonly deviceState: Buffer;
  /** The working set, and the copies of each image's tables, all still encoded. */
  readonly startParts: Partial<Record<'workingSet' | 'memory' | 'disk', Buffer>>;
};

interface Table {
  readonly index: number;
  readonly table: PageMap;
}

function tableOf(map: PageMap, index: number): PageMap {
  const builder = new PageMapBuilder(tablePages);
  builder.copy(map, index * tablePages, tablePages, 0);
  return builder.finish();
}

function joinTables(tables: readonly Table[], pages: number): PageMap {
  const builder = new PageMapBuilder(pages);
  for (const { index, table } of tables) builder.copy(table, 0, tablePages, index * tablePages);
  return builder.finish();
}

const splitIntoTables = (map: PageMap): Table[] =>
  Array.from({ length: Math.ceil(map.pages / tablePages) }, (_, index) => ({
    index,
    table: tableOf(map, index),
  })).filter(({ table }) => table.extents.length > 0);

/** As many as have no more than this many extents together. */
function smallestTables(tables: readonly Table[], maxExtents: number): Set<Table> {
  let room = 4 * maxExtents;
  const bySize = tables.toSorted((a, b) => a.table.extents.length - b.table.extents.length);
  const fits = ({ table }: Table): boolean => {
    room -= table.extents.length;
    return room >= 0;
  };
  return new Set(bySize.filter(fits));
}

function pointsIntoPacks(map: PageMap): boolean {
  for (const { sourcePage, pages } of extentsIn(map)) if (sourcePage + pages > maxPackPages) return false;
  return true;
}

const digestOf = (table: PageMap): string => sha256(wrap('table', table.sources, [extentBytes(table)]));

export interface EncodedManifest {
  readonly root: Buffer;
  /** By id. They must be in the store before the root is. */
  readonly newTables: ReadonlyMap<string, Buffer>;
  readonly tables: KnownTables;
}

/** The snapshot's sources must be packs. `known` must hold only tables that are safe from the collector. */
export function encodeManifest(
  snapshot: Snapshot,
  known: KnownTables,
  ranges: readonly StartRange[] = [],
): EncodedManifest {
  const { snapshotId, machine, takenAt, deviceState, workingSet } = snapshot;
  const newTables = new Map<string, Buffer>();
  const tables: Record<string, string> = {};
  const name = ({ index, table }: Table): TableList[number] => {
    const digest = digestOf(table);
    let tableId = tables[digest] ?? known[digest];
    if (tableId === undefined) {
      const data = wrap('table', { salt: randomId(), packs: table.sources }, [extentBytes(table)]);
      tableId = sha256(data);
      newTables.set(tableId, data);
    }
    tables[digest] = tableId;
    return { index, tableId };
  };
  const memory = splitIntoTables(snapshot.memory);
  const disk = splitIntoTables(snapshot.disk);
  const packs = layersOf(snapshot);
  const header = { snapshotId, machine, takenAt, memory: memory.map(name), disk: disk.map(name), packs };
  if (!workingSet) return { root: wrap('manifest', header, [deviceState]), newTables, tables };

  const maxExtents = workingSet.isInherited ? maxCopiedExtentsIfInherited : maxCopiedExtents;
  const copied = smallestTables([...memory, ...disk], maxExtents);
  const copy = (all: readonly Table[], { pages }: PageMap): Buffer => {
    const chosen = all.filter((table) => copied.has(table));
    return encodeTableCopies(joinTables(chosen, pages), packs);
  };
  const parts = [deviceState, encodeWorkingSet(workingSet), copy(memory, snapshot.memory), copy(disk, snapshot.disk)];
  return { root: wrap('manifest', { ...header, start: { format: 1, ranges } }, parts), newTables, tables };
}

export function decodeRoot(data: Buffer): ManifestRoot {
  const { header, part, optionalPart } = unwrap('manifest', rootSchema, data);
  const startParts = header.start
    ? { workingSet: optionalPart(1), memory: optionalPart(2), disk: optionalPart(3) }
    : {};
  return { ...header, deviceState: part(0), startParts };
}

export function decodeTable(tableId: string, data: Buffer): PageMap {
  if (sha256(data) !== tableId) throw new CoppiceError('Corrupt', `Table ${tableId} fails its hash`);
  const { header, part } = unwrap('table', z.object({ packs: z.array(hashSchema) }), data);
  const table = mapFromBytes(tablePages, header.packs, part(0));
  if (!pointsIntoPacks(table)) throw new CoppiceError('Corrupt', `Table ${tableId} points outside a pack`);
  return table;
}

export async function readRoot(store: ObjectStore, snapshotId: string): Promise<ManifestRoot | undefined> {
  const stored = await store.get(manifestKey(snapshotId));
  return stored && decodeRootOf(snapshotId, stored.data);
}

export function decodeRootOf(snapshotId: string, data: Buffer): ManifestRoot {
  const root = decodeRoot(data);
  if (root.snapshotId !== snapshotId) {
    throw new CoppiceError('Corrupt', `The manifest of ${snapshotId} describes another snapshot`);
  }
  return root;
}

/** Where they cannot be used, there are none, and the tables themselves are read. */
function copiesIn(root: ManifestRoot, image: 'memory' | 'disk', pages: number): PageMap {
  const data = root.startParts[image];
  try {
    const copies = data && decodeTableCopies(data, pages, root.packs);
    return copies && pointsIntoPacks(copies) ? copies : emptyMap(pages);
  } catch {
    return emptyMap(pages);
  }
}

export async function readTables(
  store: ObjectStore,
  root: ManifestRoot,
): Promise<{ snapshot: Snapshot; tables: KnownTables }> {
  const { snapshotId, machine, takenAt, deviceState } = root;
  const tables: Record<string, string> = {};
  const fetchTable = async (tableId: string): Promise<PageMap> => {
    const stored = await store.get(tableKey(tableId));
    if (!stored) throw new CoppiceError('Corrupt', `Table ${tableId} of snapshot ${snapshotId} is not in the store`);
    return decodeTable(tableId, stored.data);
  };
  const read = async (image: 'memory' | 'disk', sizeMb: number): Promise<PageMap> => {
    const copies = copiesIn(root, image, sizeMb * pagesPerMb);
    const found = await mapLimited(root[image], 16, async ({ index, tableId }) => {
      const copy = tableOf(copies, index);
      const table = copy.extents.length > 0 ? copy : await fetchTable(tableId);
      tables[digestOf(table)] = tableId;
      return { index, table };
    });
    return joinTables(found, sizeMb * pagesPerMb);
  };
  const [memory, disk] = await Promise.all([read('memory', machine.memoryMb), read('disk', machine.diskMb)]);
  const snapshot = { snapshotId, machine, takenAt, deviceState, memory, disk };
  return { snapshot: withWorkingSet(snapshot, root.startParts.workingSet), tables };
}

export async function readManifest(
  store: ObjectStore,
  snapshotId: string,
): Promise<{ snapshot: Snapshot; tables: KnownTables } | undefined> {
  const root = await readRoot(store, snapshotId);
  return root && readTables(store, root);
}
