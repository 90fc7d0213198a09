/** What images that share layers take in a store. */
import { blockPages, extentsIn } from '../../dist/storage/page-map.js';
import { readManifest, readRoot, tableKey } from '../../dist/storage/remote/manifest.js';
import { indexBytes, packKey, readIndex } from '../../dist/storage/remote/pack.js';

/** The stored bytes of every chunk and table that the disks of these templates need, each counted once. */
export async function diskBytesOf({ store, templates }, names) {
  const chunks = new Map();
  const tableIds = new Set();
  for (const name of names) {
    const { snapshotId } = (await templates.resolve(name)).build.snapshot;
    const { disk } = (await readManifest(store, snapshotId)).snapshot;
    for (const { tableId } of (await readRoot(store, snapshotId)).disk) tableIds.add(tableId);
    for (const { source, sourcePage, pages } of extentsIn(disk, 0, disk.pages)) {
      chunks.set(source, chunks.get(source) ?? new Set());
      for (let page = sourcePage; page < sourcePage + pages; page++) {
        chunks.get(source).add(Math.floor(page / blockPages));
      }
    }
  }
  let bytes = 0;
  for (const [packId, numbers] of chunks) {
    const places = readIndex(packId, await store.getRange(packKey(packId), 0, indexBytes));
    for (const number of numbers) bytes += places[number].bytes;
  }
  for (const tableId of tableIds) bytes += (await store.get(tableKey(tableId))).data.length;
  return bytes;
}
