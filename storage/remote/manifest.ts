/**
 * A manifest has two levels: a root, and a table for each 256 MiB of an image that holds data. Tables map pages
 * straight to packs, and an unchanged one is shared with the parent's manifest. docs/formats.md has the layout.
 */
import { z } from 'zod';
import { mapLimited } from '../../domain/async.js';
import { CoppiceError } from '../../domain/errors.js';
import { randomId, sha256 } from '../../domain/keys.js';
import { idSchema, machineSchema } from '../../domain/fleet/machine.js';
import type { KnownTables } from '../daemon/protocol.js';
import { unwrap, wrap } from '../envelope.js';
import { extentBytes, extentsIn, mapFromBytes, type PageMap, PageMapBuilder, pagesPerMb } from '../page-map.js';
import { hashSchema, layersOf, maxPackPages, type Snapshot } from '../snapshot-file.js';
import type { ObjectStore } from '../stores/object-store.js';

const tablePages = 256 * pagesPerMb;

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
});
export type ManifestRoot = z.infer<typeof rootSchema> & { readonly deviceState: Buffer };

const digestOf = (table: PageMap): string => sha256(wrap('table', table.sources, [extentBytes(table)]));

export interface EncodedManifest {
  readonly root: Buffer;
  /** By id. They must be in the store before the root is. */
  readonly newTables: ReadonlyMap<string, Buffer>;
  readonly tables: KnownTables;
}

/** The snapshot's sources must be packs. `known` must hold only tables that are safe from the collector. */
export function encodeManifest(snapshot: Snapshot, known: KnownTables): EncodedManifest {
  const newTables = new Map<string, Buffer>();
  const tables: Record<string, string> = {};
  const split = (map: PageMap): TableList => {
    const list: TableList = [];
    for (let index = 0; index * tablePages < map.pages; index++) {
      const builder = new PageMapBuilder(tablePages);
      builder.copy(map, index * tablePages, tablePages, 0);
      const table = builder.finish();
      if (table.extents.length === 0) continue;
      const digest = digestOf(table);
      let tableId = tables[digest] ?? known[digest];
      if (tableId === undefined) {
        const data = wrap('table', { salt: randomId(), packs: table.sources }, [extentBytes(table)]);
        tableId = sha256(data);
        newTables.set(tableId, data);
      }
      tables[digest] = tableId;
      list.push({ index, tableId });
    }
    return list;
  };
  const { snapshotId, machine, takenAt, memory, disk, deviceState } = snapshot;
  const header = { snapshotId, machine, takenAt, memory: split(memory), disk: split(disk), packs: layersOf(snapshot) };
  return { root: wrap('manifest', header, [deviceState]), newTables, tables };
}

export function decodeRoot(data: Buffer): ManifestRoot {
  const { header, part } = unwrap('manifest', rootSchema, data);
  return { ...header, deviceState: part(0) };
}

export function decodeTable(tableId: string, data: Buffer): PageMap {
  if (sha256(data) !== tableId) throw new CoppiceError('Corrupt', `Table ${tableId} fails its hash`);
  const { header, part } = unwrap('table', z.object({ packs: z.array(hashSchema) }), data);
  const table = mapFromBytes(tablePages, header.packs, part(0));
  for (const { sourcePage, pages } of extentsIn(table)) {
    if (sourcePage + pages > maxPackPages) throw new CoppiceError('Corrupt', `Table ${tableId} points outside a pack`);
  }
  return table;
}

export async function readRoot(store: ObjectStore, snapshotId: string): Promise<ManifestRoot | undefined> {
  const stored = await store.get(manifestKey(snapshotId));
  const root = stored && decodeRoot(stored.data);
  if (root && root.snapshotId !== snapshotId) {
    throw new CoppiceError('Corrupt', `The manifest of ${snapshotId} describes another snapshot`);
  }
  return root;
}

export async function readManifest(
  store: ObjectStore,
  snapshotId: string,
): Promise<{ snapshot: Snapshot; tables: KnownTables } | undefined> {
  const root = await readRoot(store, snapshotId);
  if (!root) return undefined;
  const tables: Record<string, string> = {};
  const join = async (list: TableList, sizeMb: number): Promise<PageMap> => {
    const fetched = await mapLimited(list, 16, async ({ index, tableId }) => {
      const stored = await store.get(tableKey(tableId));
      if (!stored) throw new CoppiceError('Corrupt', `Table ${tableId} of snapshot ${snapshotId} is not in the store`);
      const table = decodeTable(tableId, stored.data);
      tables[digestOf(table)] = tableId;
      return { index, table };
    });
    const builder = new PageMapBuilder(sizeMb * pagesPerMb);
    for (const { index, table } of fetched) builder.copy(table, 0, tablePages, index * tablePages);
    return builder.finish();
  };
  const { machine, takenAt, deviceState } = root;
  const [memory, disk] = await Promise.all([join(root.memory, machine.memoryMb), join(root.disk, machine.diskMb)]);
  return { snapshot: { snapshotId, machine, takenAt, deviceState, memory, disk }, tables };
}
