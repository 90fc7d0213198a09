/**
 * A pack is one object of up to 64 compressed chunks of 64 pages. It starts with an index of their hashes, and is
 * named by the hash of that index, so any chunk can be fetched and verified alone.
 */
import { createHash, randomBytes } from 'node:crypto';
import { addon } from '../../native/addon.js';
import { CoppiceError } from '../../domain/errors.js';
import { blockPages, pageBytes } from '../page-map.js';

const signature = Buffer.from('coppice pack 1\n\0');
const saltBytes = 16;
const entryBytes = 4 + 32;
export const chunksPerPack = 64;
export const chunkBytes = blockPages * pageBytes;
export const indexBytes = signature.length + saltBytes + chunksPerPack * entryBytes;
const maxCompressedBytes = 2 * chunkBytes;
export const maxPackBytes = indexBytes + chunksPerPack * maxCompressedBytes;

const hashOf = (data: Uint8Array): Buffer => createHash('sha256').update(data).digest();

export const packKey = (packId: string): string => `packs/${packId}`;

export interface Pack {
  readonly packId: string;
  readonly data: Uint8Array;
}

export function buildPack(compressedChunks: readonly Buffer[]): Pack {
  const index = Buffer.alloc(indexBytes);
  // Salted, so that no upload can ever recreate a name that the collector is about to delete.
  let at = signature.copy(index) + randomBytes(saltBytes).copy(index, signature.length);
  for (const chunk of compressedChunks) {
    at = index.writeUInt32LE(chunk.length, at);
    at += hashOf(chunk).copy(index, at);
  }
  return { packId: hashOf(index).toString('hex'), data: Buffer.concat([index, ...compressedChunks]) };
}

export interface ChunkPlace {
  readonly offset: number;
  readonly bytes: number;
  readonly hash: Buffer;
}

export function readIndex(packId: string, index: Buffer): ChunkPlace[] {
  const corrupt = new CoppiceError('Corrupt', `The index of pack ${packId} is damaged`);
  if (index.length !== indexBytes || hashOf(index).toString('hex') !== packId) throw corrupt;
  if (!index.subarray(0, signature.length).equals(signature)) throw corrupt;
  const places: ChunkPlace[] = [];
  let offset = indexBytes;
  for (let at = signature.length + saltBytes; at < indexBytes; at += entryBytes) {
    const bytes = index.readUInt32LE(at);
    if (bytes === 0) break;
    if (bytes > maxCompressedBytes) throw corrupt;
    places.push({ offset, bytes, hash: index.subarray(at + 4, at + entryBytes) });
    offset += bytes;
  }
  return places;
}

export function checkChunk(packId: string, place: ChunkPlace, compressed: Buffer): Buffer {
  if (!hashOf(compressed).equals(place.hash)) {
    throw new CoppiceError('Corrupt', `The chunk at ${place.offset} of pack ${packId} fails its hash`);
  }
  return compressed;
}

export const unpackChunk = (compressed: Buffer): Promise<Buffer> => addon().decompress(compressed, chunkBytes);
