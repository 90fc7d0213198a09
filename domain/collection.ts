/** What a collection's workflow and its activities say to each other. */

export interface Amount {
  readonly objects: number;
  readonly bytes: number;
}

export type ExpiredKind = 'rollouts' | 'episodes' | 'lineage' | 'taskTemplates';

export interface Collected extends Amount {
  /** How many of each a retention has ended, if any. */
  readonly expired?: Partial<Record<ExpiredKind, number>>;
}

/** In days. What has none is kept for good. */
export type Retention = Partial<Record<Exclude<ExpiredKind, 'episodes'>, number>>;

/** Objects that may be garbage, in a note. `first` and `last` bound the keys by which they are marked. */
export interface Batch {
  readonly noteId: string;
  readonly first: string;
  readonly last: string;
}

/** How far a collection is. It goes on from here after any failure, on any worker. */
export interface Collection {
  readonly id: string;
  readonly isDryRun: boolean;
  readonly graceMs: number;
  /** Absent once it is over. */
  readonly stage?: string;
  /** Where the stage goes on, and how many pages it has done. */
  readonly after?: string;
  readonly page: number;
  readonly batches: readonly Batch[];
  /** One for each page of roots in this marking. */
  readonly markIds: readonly string[];
  /** By page of roots, the note of the manifests that the first marking read. */
  readonly readIds: Readonly<Record<string, string>>;
  /** The use of some by an open rollout could not be noted, so none expires this time. */
  readonly sparesTemplates?: boolean;
  /** The grace comes before its next stage. */
  readonly mustWait?: boolean;
  readonly total: Collected;
}

export const nothingCollected: Collected = { objects: 0, bytes: 0 };

export const amountOf = (objects: readonly { readonly bytes: number }[]): Amount => ({
  objects: objects.length,
  bytes: objects.reduce((sum, { bytes }) => sum + bytes, 0),
});

export function sumOf(...parts: readonly Collected[]): Collected {
  const expired: Record<string, number> = {};
  for (const [kind, count] of parts.flatMap((part) => Object.entries(part.expired ?? {}))) {
    expired[kind] = (expired[kind] ?? 0) + count;
  }
  return {
    objects: parts.reduce((sum, { objects }) => sum + objects, 0),
    bytes: parts.reduce((sum, { bytes }) => sum + bytes, 0),
    ...(Object.keys(expired).length > 0 && { expired }),
  };
}
