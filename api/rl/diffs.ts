import { isUtf8 } from 'node:buffer';
import { structuredPatch, type StructuredPatch } from 'diff';
import { mapLimited } from '../../domain/async.js';
import { areAlike, type Contents, type FoundChanges } from '../../domain/rl/file-changes.js';
import type { FileChange } from '../../domain/rl/inspection.js';

/** Bounds the time that a guest's files can take of the API. */
const maxEditLength = 2000;

async function patchOf({ before, after }: Contents): Promise<string | undefined> {
  if (before === undefined || after === undefined) return undefined;
  const sides = [before, after].map((side) => Buffer.from(side, 'base64'));
  if (sides.some((side) => !isUtf8(side) || side.includes(0))) return undefined;
  const [earlier = '', later = ''] = sides.map(String);
  const patch = await new Promise<StructuredPatch | undefined>((callback) => {
    structuredPatch('', '', earlier, later, undefined, undefined, { context: 3, maxEditLength, callback });
  });
  const lines = patch?.hunks.flatMap(({ oldStart, oldLines, newStart, newLines, lines: hunk }) => [
    `@@ -${oldStart},${oldLines} +${newStart},${newLines} @@`,
    ...hunk,
  ]);
  return lines?.length ? lines.join('\n') : undefined;
}

/** A file that was only written again, or touched, has not changed. */
function isSame({ before, after, contents }: FoundChanges['files'][number]): boolean {
  return Boolean(
    before && after && areAlike(before, after) && contents?.before !== undefined && contents.before === contents.after,
  );
}

/** In the order of their paths. */
export function describeChanges({ files }: FoundChanges): Promise<FileChange[]> {
  const changed = files.filter((file) => !isSame(file)).sort((a, b) => (a.path < b.path ? -1 : 1));
  return mapLimited(changed, 8, async ({ contents, ...file }) => ({
    ...file,
    patch: contents && (await patchOf(contents)),
  }));
}
