/** Finds out how an S3 server takes conditional writes, on which every record depends. */
import { ignore } from '../../domain/async.js';
import { randomId } from '../../domain/keys.js';
import type { ObjectStore } from './object-store.js';
import { UnsafeStore } from './store-check.js';

export type Condition = { readonly IfNoneMatch: '*' } | { readonly IfMatch: string };
export const ifAbsent: Condition = { IfNoneMatch: '*' };

export interface Dialect {
  readonly ifVersion: (version: string) => Condition;
  /** Some releases of MinIO let `If-Match` pass where there is no object. */
  readonly matchesMissingKeys: boolean;
}

type Write = (key: string, data: Uint8Array, condition: Condition) => Promise<boolean>;

const bare = (version: string): string => version.replaceAll('"', '');
/** The standard has quotes, to which some releases of Ceph, and DigitalOcean Spaces, always answer 412. */
const spellings: Dialect['ifVersion'][] = [
  (version) => ({ IfMatch: `"${bare(version)}"` }),
  (version) => ({ IfMatch: bare(version) }),
];

const unfit = (fault: string): UnsafeStore => new UnsafeStore(`${fault}, and Coppice needs conditional writes`);

/** A server that ignores the conditions would let a stale host overwrite a newer checkpoint. */
export async function probeConditions(store: Pick<ObjectStore, 'get' | 'delete'>, write: Write): Promise<Dialect> {
  const key = `probes/${randomId()}`;
  const passes = (condition: Condition): Promise<boolean> => write(key, Buffer.from(randomId()), condition);
  const remove = (): Promise<void> => store.delete(key).catch(ignore);
  if (!(await passes(ifAbsent))) throw unfit('refuses If-None-Match on a free key');
  try {
    const first = (await store.get(key))?.version;
    if (!first) throw unfit('gives no ETag for an object that was just written');
    if (await passes(ifAbsent)) throw unfit('ignores If-None-Match');
    for (const ifVersion of spellings) {
      if (!(await passes(ifVersion(first)))) continue;
      if (await passes(ifVersion(first))) throw unfit('ignores If-Match');
      await store.delete(key);
      return { ifVersion, matchesMissingKeys: await passes(ifVersion(first)) };
    }
    throw unfit("refuses If-Match with an object's own ETag");
  } finally {
    await remove();
  }
}
