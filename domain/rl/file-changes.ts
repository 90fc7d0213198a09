/** Compares two lists of a guest's files, as native/census prints them. A guest can make them say anything. */
import { constants } from 'node:fs';
import { setImmediate as nextTurn } from 'node:timers/promises';
import type { FileChange, FileState } from './inspection.js';
import { rlLimits } from './limits.js';

/** A small file's, in base64, or a link's target. */
export interface Contents {
  readonly before?: string;
  readonly after?: string;
}

export interface FoundChanges {
  readonly files: readonly (FileChange & { readonly contents?: Contents })[];
  readonly omitted: number;
}

const types: Readonly<Record<number, FileState['type']>> = {
  [constants.S_IFREG]: 'file',
  [constants.S_IFDIR]: 'folder',
  [constants.S_IFLNK]: 'link',
};

/** The host's heartbeats get a turn after so many entries. */
const entriesPerTurn = 5000;

async function forEachOf<Item>(items: Iterable<Item>, use: (item: Item) => void): Promise<void> {
  let count = 0;
  for (const item of items) {
    use(item);
    if (++count % entriesPerTurn === 0) await nextTurn();
  }
}

/** Each is a path and its facts. In Latin-1, so that names that are not UTF-8 stay distinct. */
function* entriesOf(printed: Buffer): Generator<readonly [string, string]> {
  const entries = printed.toString('latin1').matchAll(/([0-7]{1,7} (?:\d{1,20} ){3}[\w.]{1,60}) ([^\0]+)/g);
  for (const [, facts = '', path = ''] of entries) yield [path, facts];
}

function stateOf(facts: string): FileState {
  const [octal = '0', uid = '', gid = '', size] = facts.split(' ');
  const mode = Number.parseInt(octal, 8);
  const type = types[mode & constants.S_IFMT] ?? 'other';
  return {
    type,
    mode: (mode & 0o7777).toString(8),
    owner: `${uid}:${gid}`,
    bytes: hasContent({ type }) ? Number(size) : 0,
  };
}

export const hasContent = ({ type }: Pick<FileState, 'type'>): boolean => type === 'file' || type === 'link';

export const areAlike = (a: FileState, b: FileState): boolean =>
  a.type === b.type && a.mode === b.mode && a.owner === b.owner && a.bytes === b.bytes;

function changeOf(name: string, earlier: string | undefined, later: string | undefined): FileChange | undefined {
  if (earlier === later) return undefined;
  const path = Buffer.from(name, 'latin1').toString().slice(0, 4096);
  const [before, after] = [earlier, later].map((facts) => (facts === undefined ? undefined : stateOf(facts)));
  if (!before || !after) return { path, change: before ? 'removed' : 'added', before, after };
  // A folder is stamped whenever something in it comes or goes.
  return !hasContent(after) && areAlike(before, after) ? undefined : { path, change: 'changed', before, after };
}

/** Of too many, the shallowest are given, so that one installed package hides nothing else. */
export async function findChanges(earlier: Buffer, later: Buffer): Promise<FoundChanges> {
  const { files: maxFiles } = rlLimits.diff;
  let best: { change: FileChange; rank: number }[] = [];
  let count = 0;
  const keepBest = (): void => {
    best = best.sort((a, b) => a.rank - b.rank).slice(0, maxFiles);
  };
  const note = (change: FileChange | undefined): void => {
    if (!change) return;
    count++;
    best.push({ change, rank: change.path.split('/').length + (change.change === 'changed' ? 0 : 2) });
    if (best.length > 2 * maxFiles) keepBest();
  };

  const unmatched = new Map<string, string>();
  await forEachOf(entriesOf(earlier), ([path, facts]) => unmatched.set(path, facts));
  await forEachOf(entriesOf(later), ([path, facts]) => {
    note(changeOf(path, unmatched.get(path), facts));
    unmatched.delete(path);
  });
  await forEachOf(unmatched, ([path, facts]) => note(changeOf(path, facts, undefined)));
  keepBest();
  return { files: best.map(({ change }) => change), omitted: count - best.length };
}
