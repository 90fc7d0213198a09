/** The files in which a host describes its snapshots and layers. docs/formats.md specifies them. */
import { z } from 'zod';
import { idSchema, type Machine, machineSchema } from '../domain/fleet/machine.js';
import { unwrap, wrap } from './envelope.js';
import { extentBytes, mapFromBytes, type PageMap, pagesPerMb } from './page-map.js';
import { decodeWorkingSet, encodeWorkingSet, type WorkingSet } from './working-set.js';

export interface Snapshot {
  readonly snapshotId: string;
  readonly machine: Machine;
  readonly takenAt: number;
  readonly deviceState: Buffer;
  readonly memory: PageMap;
  readonly disk: PageMap;
  readonly workingSet?: WorkingSet;
}

export const hashSchema = z.string().regex(/^[0-9a-f]{64}$/);
const layerIds = z.array(z.string().regex(/^[a-z0-9-]{1,80}$/));

const headerSchema = z.object({
  snapshotId: idSchema,
  machine: machineSchema,
  takenAt: z.number(),
  memoryLayers: layerIds,
  diskLayers: layerIds,
});

export function encodeSnapshot({ deviceState, memory, disk, workingSet, ...header }: Snapshot): Buffer {
  return wrap('snapshot', { ...header, memoryLayers: memory.sources, diskLayers: disk.sources }, [
    deviceState,
    extentBytes(memory),
    extentBytes(disk),
    ...(workingSet ? [encodeWorkingSet(workingSet)] : []),
  ]);
}

export function decodeSnapshot(data: Buffer): Snapshot {
  const { header, part, optionalPart } = unwrap('snapshot', headerSchema, data);
  const { memoryLayers, diskLayers, ...rest } = header;
  const snapshot = {
    ...rest,
    deviceState: Buffer.from(part(0)),
    memory: mapFromBytes(header.machine.memoryMb * pagesPerMb, memoryLayers, part(1)),
    disk: mapFromBytes(header.machine.diskMb * pagesPerMb, diskLayers, part(2)),
  };
  return withWorkingSet(snapshot, optionalPart(3));
}

/** One that cannot be used is left out. */
export function withWorkingSet(snapshot: Snapshot, encoded: Buffer | undefined): Snapshot {
  const workingSet = decodeWorkingSet(encoded, snapshot);
  return workingSet ? { ...snapshot, workingSet } : snapshot;
}

export const layersOf = ({ memory, disk }: Record<'memory' | 'disk', Pick<PageMap, 'sources'>>): string[] => [
  ...new Set([...memory.sources, ...disk.sources]),
];

/** A layer's origin maps its pages to packs in the store. Once it has one, its pages can be evicted. */
export const originSuffix = '.origin';

export const encodeOrigin = (origin: PageMap): Buffer =>
  wrap('origin', { pages: origin.pages, packs: origin.sources }, [extentBytes(origin)]);

export function decodeOrigin(data: Buffer): PageMap {
  const { header, part } = unwrap('origin', z.object({ pages: z.int(), packs: z.array(hashSchema) }), data);
  return mapFromBytes(header.pages, header.packs, part(0));
}

/** A pack from the store serves as a layer too, page for page, and is then named by its hash. */
export const isPack = (layerId: string): boolean => hashSchema.safeParse(layerId).success;
export const maxPackPages = 4096;
