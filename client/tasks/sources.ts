/** Finds the tasks at a path, and selects among them by name. None is read yet. */
import { existsSync, readdirSync, realpathSync, statSync } from 'node:fs';
import { basename, dirname, join, resolve } from 'node:path';
import { minimatch } from 'minimatch';
import { messageOf } from '../../domain/errors.js';
import type { LightTask } from '../../domain/rl/task.js';
import { behindCutLink, isBehindCutLink } from '../links.js';
import { readNamedText } from '../text-files.js';
import type { ReadOptions } from './options.js';

const maxDepth = 16;

export type Source = {
  readonly where: string;
  /** What globs are matched against. A line that is broken has none. */
  readonly label?: string;
} & ({ readonly folder: string } | { readonly light: unknown } | { readonly fault: string });

function sourceOfLight(where: string, light: unknown): Source {
  const id = (light as { id?: unknown } | null)?.id;
  return { where, light, label: typeof id === 'string' || typeof id === 'number' ? String(id) : undefined };
}

function sourceOfLine(where: string, line: string): Source {
  try {
    return sourceOfLight(where, JSON.parse(line));
  } catch (error) {
    return { where, fault: messageOf(error) };
  }
}

/** `above` holds the real paths of the folders that led here, since a link may lead back. */
function sourcesInFolder(path: string, above: readonly string[]): Source[] {
  const place = { where: path, label: basename(resolve(path)) };
  const toml = join(path, 'task.toml');
  if (existsSync(toml)) return [{ ...place, folder: path }];
  if (above.length > 0 && place.label.startsWith('.')) return [];
  if (isBehindCutLink(toml)) return [{ ...place, fault: `it ${behindCutLink}` }];
  const real = realpathSync(path);
  if (above.includes(real)) return [];
  if (above.length > maxDepth) return [{ ...place, fault: `it is more than ${maxDepth} folders deep` }];
  const inside = readdirSync(path, { withFileTypes: true })
    .filter((entry) => entry.isDirectory() || (entry.isSymbolicLink() && mayBeFolder(join(path, entry.name))))
    .map(({ name }) => name)
    .sort()
    .flatMap((name) => sourcesInFolder(join(path, name), [...above, real]));
  const lacksToml = inside.length === 0 && existsSync(join(path, 'instruction.md'));
  return lacksToml ? [{ ...place, fault: 'there is no task.toml' }] : inside;
}

function isFolder(path: string): boolean {
  return existsSync(path) && statSync(path).isDirectory();
}

const mayBeFolder = (path: string): boolean => isFolder(path) || isBehindCutLink(path);

function sourcesAt(path: string): Source[] {
  if (!existsSync(path)) throw new Error(`There is no file or folder ${path}`);
  if (isFolder(path)) return sourcesInFolder(path, []);
  if (basename(path) === 'task.toml') return sourcesInFolder(dirname(path), []);
  return readNamedText(path)
    .split('\n')
    .flatMap((line, at) => (line.trim() === '' ? [] : sourceOfLine(`${path}, line ${at + 1}`, line.trim())));
}

/** As Python's fnmatch, to which slashes, backslashes and leading dots are like any other character. */
function matches(label: string, glob: string): boolean {
  const flat = (text: string): string => `_${text.replaceAll('/', '\u{e000}').replaceAll('\\', '\u{e001}')}`;
  return minimatch(flat(label), flat(glob), { nobrace: true, noext: true, noglobstar: true });
}

/** A Harbor task's folder, a folder of those, a JSON Lines file, or a list. */
export function selectSources(from: string | readonly LightTask[], options: ReadOptions): Source[] {
  const { includeTaskName: included, excludeTaskName: excluded } = options;
  const all =
    typeof from === 'string' ? sourcesAt(from) : from.map((light, at) => sourceOfLight(`Task ${at + 1}`, light));
  if (all.length === 0 && typeof from === 'string') {
    throw new Error(`${from} holds no tasks: no folder with a task.toml, and no line of JSON`);
  }
  const fits = ({ label }: Source, globs: readonly string[]) =>
    label !== undefined && globs.some((glob) => matches(label, glob));
  if (included.length > 0 && !all.some((source) => fits(source, included))) {
    const some = all.flatMap(({ label }) => label ?? []).slice(0, 5);
    throw new Error(`None of ${all.length} task(s) matches ${included.join(' or ')}. Some are: ${some.join(', ')}`);
  }
  // A broken line may be one that was asked for.
  const selected = all
    .filter((source) => included.length === 0 || source.label === undefined || fits(source, included))
    .filter((source) => !fits(source, excluded));
  if (selected.length === 0 && all.length > 0) throw new Error(`Every task is excluded by ${excluded.join(' or ')}`);
  return selected;
}
