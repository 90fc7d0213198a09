export interface StoredObject {
  readonly data: Buffer;
  /** Changes when the content does. */
  readonly version: string;
}

export interface Listed {
  readonly key: string;
  readonly bytes: number;
}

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
}
