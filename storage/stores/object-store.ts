export interface StoredObject {
  readonly data: Buffer;
  /** Changes when the content does. */
  readonly version: string;
}

export interface Listed {
  readonly key: string;
  readonly bytes: number;
}

export interface Entry extends Listed {
  /** By the store's clock. */
  readonly modifiedAt: number;
  /** Changes when the content does. */
  readonly stamp: string;
}

/** What S3 gives in one request. */
export const keysPerRequest = 1000;

/** The most that is ever read in one piece, whatever the store claims an object holds. */
export const maxObjectBytes = 64 << 20;

/** A bucket or a folder. An outage is an `Unavailable` error, and what no retry can cure is `StoreRefused`. */
export interface ObjectStore {
  get(key: string): Promise<StoredObject | undefined>;
  /** Gives fewer bytes where the object ends. */
  getRange(key: string, offset: number, bytes: number): Promise<Buffer | undefined>;
  put(key: string, data: Uint8Array): Promise<void>;
  /** Writes only over that version, or, with none, only if the key is free. */
  putIf(key: string, data: Uint8Array, version: string | undefined): Promise<boolean>;
  delete(key: string): Promise<void>;
  /** `prefix` ends with a slash. */
  list(prefix: string): Promise<Listed[]>;
  /** In the order of their keys, from the first beyond `after`. Fewer than `limit` means that there are no more. */
  page(prefix: string, after: string | undefined, limit: number): Promise<Entry[]>;
}

/** What is deleted meanwhile does not disturb it. */
export async function* pagesOf(store: ObjectStore, prefix: string): AsyncGenerator<Entry[], void> {
  for (let after: string | undefined; ;) {
    const entries = await store.page(prefix, after, keysPerRequest);
    yield entries;
    if (entries.length < keysPerRequest) return;
    after = entries.at(-1)?.key;
  }
}
