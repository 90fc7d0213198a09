/** The records that keep objects in the store: what each kind keeps, and when one of it is over. */
import { mapLimited } from '../../domain/async.js';
import { type Collected, type ExpiredKind, nothingCollected, sumOf } from '../../domain/collection.js';
import { isKept } from '../../domain/rl/keeping.js';
import { buildLimits, dayMs } from '../../domain/templates/limits.js';
import { type Build, isTaskTemplate } from '../../domain/templates/template.js';
import { logsPrefix } from '../catalog/build-logs.js';
import type { Catalog } from '../catalog/catalog.js';
import { partsPrefix } from '../catalog/uploads.js';
import { episodeIn, snapshotIdsOf } from '../rl/kept-episodes.js';
import { possibleOwners } from '../rl/rl-catalog.js';
import { asUnreadable, type RecordEntry, type Records, UnreadableRecord } from '../stores/records.js';
import { type Context, sizesOf } from './context.js';
import { hasOutlived } from './retention.js';

/** Marks every part of every upload. */
export const anyUpload = `${partsPrefix}*`;

export interface Uses {
  readonly snapshotIds?: readonly string[];
  readonly keys?: readonly string[];
}

export interface RootsPage {
  readonly uses: readonly Uses[];
  readonly collected: Collected;
  readonly next?: string;
}

/** With `expires`, it first deletes the records that are over. */
export type ReadRoots = (context: Context, after: string | undefined, expires: boolean) => Promise<RootsPage>;

type Found<Value> = RecordEntry & { readonly value: Value | UnreadableRecord };

interface Rules<Value> {
  readonly isOver?: (found: Found<Value>, context: Context) => boolean | Promise<boolean>;
  readonly uses: (found: Found<Value>) => Uses;
  /** Set where a retention ends them, which is reported. */
  readonly expiresAs?: ExpiredKind;
}

/** An unreadable root stops the collection, since it may keep anything. */
function valueOf<Value>({ value }: Found<Value>): Value {
  if (value instanceof UnreadableRecord) throw value;
  return value;
}

const ifReadable = <Value>({ value }: Found<Value>): Value | undefined =>
  value instanceof UnreadableRecord ? undefined : value;
const isDamaged = ({ value }: Found<unknown>): boolean => value instanceof UnreadableRecord && !value.isNewer;
const isOlder = (at: number | undefined, ms: number): boolean => at !== undefined && Date.now() - at > ms;

/** A day later than a build stops finding one, so that none is deleted just as a build takes it. */
const unusedMs = buildLimits.keepMs + dayMs;

function kind<Value>(recordsOf: (catalog: Catalog) => Records<Value>, rules: Rules<Value>): ReadRoots {
  return async (context, after, expires) => {
    const records = recordsOf(context.catalog);
    const { entries, next } = await records.page(after, sizesOf(context).page);
    const kept: Found<Value>[] = [];
    let collected = nothingCollected;
    await mapLimited(entries, 16, async (entry) => {
      const value = await records.get(entry.id).catch(asUnreadable);
      if (value === undefined) return;
      const found = { ...entry, value };
      if (!expires || !(await rules.isOver?.(found, context))) {
        kept.push(found);
        return;
      }
      if (!context.isDryRun) await records.delete(entry.id, ifReadable(found));
      const { expiresAs } = rules;
      if (expiresAs) collected = sumOf(collected, { objects: 1, bytes: entry.bytes, expired: { [expiresAs]: 1 } });
    });
    return { uses: kept.map(rules.uses), collected, next };
  };
}

const snapshotsOf = ({ snapshot, beforeLaunch, boots = [] }: Build): string[] =>
  [snapshot, beforeLaunch, ...boots.map((boot) => boot.snapshot)].flatMap((each) => each?.snapshotId ?? []);

const hosts = kind(({ fleet }) => fleet.roots, { uses: valueOf });

/** In the order in which snapshots change hands: a host lets go of one only after a checkpoint or a name has it. */
export const rootKinds: Readonly<Record<string, ReadRoots>> = {
  hosts,

  checkpoints: kind(({ checkpoints }) => checkpoints.records, {
    async isOver(found, { isSandboxOpen }) {
      const record = ifReadable(found);
      return record !== undefined && !(await isSandboxOpen(found.id, record.parentId));
    },
    uses: (found) => ({ snapshotIds: [valueOf(found).snapshot?.snapshotId ?? []].flat() }),
  }),

  steps: kind(({ stepCache }) => stepCache.records, {
    // No build can take a damaged one.
    isOver: (found) => isDamaged(found) || isOlder(ifReadable(found)?.usedAt, unusedMs),
    uses: (found) => ({ snapshotIds: [valueOf(found).stage.snapshot.snapshotId] }),
  }),

  holds: kind(({ rl }) => rl.holds, {
    async isOver(found, { isWorkflowOpen }) {
      const hold = ifReadable(found);
      if (!hold && !isDamaged(found)) return false;
      return !(await mapLimited(hold ? [hold.workflowId] : possibleOwners(found.id), 1, isWorkflowOpen)).includes(true);
    },
    uses: (found) => ({ snapshotIds: valueOf(found).snapshotIds }),
  }),

  // After the holds, since an episode is kept before its hold goes.
  kept: kind(({ rl }) => rl.kept.records, {
    async isOver(found, { catalog }) {
      const dated = ifReadable(found) ?? (await catalog.rl.episodes.getIfReadable(episodeIn(found.id)))?.view;
      return dated !== undefined && !isKept(dated);
    },
    uses: (found) => ({ snapshotIds: snapshotIdsOf(valueOf(found).state) }),
  }),

  templates: kind(({ templates }) => templates.records, {
    isOver(found, { retention }) {
      const template = ifReadable(found);
      // A use rewrites the record. One that was never built waits for its recipe to expire.
      const usedAt = Math.max(found.modifiedAt, template?.usedAt ?? 0);
      const unusedSince = usedAt + (template?.builds.length ? dayMs / 2 : unusedMs);
      return template !== undefined && isTaskTemplate(template) && hasOutlived(unusedSince, retention?.taskTemplates);
    },
    uses: (found) => ({ snapshotIds: valueOf(found).builds.flatMap(snapshotsOf) }),
    expiresAs: 'taskTemplates',
  }),

  builds: kind(({ builds }) => builds.records, {
    isOver: (found) => isOlder(ifReadable(found)?.updatedAt, buildLimits.keepMs),
    uses: ({ id }) => ({ keys: [`${logsPrefix}${id.slice(id.indexOf('/') + 1)}/`] }),
  }),

  uploads: kind(({ uploads }) => uploads.records, {
    isOver: (found) => isOlder(ifReadable(found)?.usedAt, unusedMs),
    uses(found) {
      const upload = ifReadable(found);
      return { keys: [upload ? `${partsPrefix}${upload.uploadId}/` : anyUpload] };
    },
  }),

  // A long marking gives a host the time to take a snapshot up from a record that goes before it is read.
  'hosts again': hosts,
};

/** These keep nothing, and only expire. */
export const leftoverKinds: Readonly<Record<string, ReadRoots>> = {
  recipes: kind(({ builds }) => builds.deferred, {
    isOver: (found) => isOlder(ifReadable(found)?.usedAt, buildLimits.keepMs),
    uses: () => ({}),
  }),
  claims: kind(({ stepCache }) => stepCache.claims, {
    isOver: ({ modifiedAt }) => isOlder(modifiedAt, dayMs),
    uses: () => ({}),
  }),
};
