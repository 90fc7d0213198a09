/** JSON as chat servers write it, and as they will read it. */
import type { Fields } from '../../domain/rl/messages.js';
import { wellFormed } from '../../domain/text.js';

const maxDepth = 32;
const pythonNumbers: Readonly<Record<string, string>> = { NaN: 'null', Infinity: '1e999', '-Infinity': '-1e999' };

export const isObject = (value: unknown): value is Fields =>
  typeof value === 'object' && value !== null && !Array.isArray(value);

export function parseJson(text: string): unknown {
  try {
    return JSON.parse(text);
  } catch {
    return undefined;
  }
}

/** Also takes the numbers that Python writes and JSON lacks. */
export function parseBody(text: string): unknown {
  let isInString = false;
  const mend = (token: string): string => {
    if (token === '"') isInString = !isInString;
    return isInString ? token : (pythonNumbers[token] ?? token);
  };
  return parseJson(text) ?? parseJson(text.replace(/\\.|"|NaN|-?Infinity/g, mend));
}

/** A copy that any parser takes, and that `JSON.stringify` has the stack for. */
export function portable(value: unknown, depth = 0): unknown {
  if (typeof value === 'string') return wellFormed(value);
  if (typeof value === 'number') return Number.isFinite(value) ? value : null;
  if (typeof value !== 'object' || value === null) return value;
  if (depth >= maxDepth) return null;
  if (Array.isArray(value)) return value.map((item) => portable(item, depth + 1));
  return Object.fromEntries(Object.entries(value).map(([key, item]) => [wellFormed(key), portable(item, depth + 1)]));
}

export const without = (fields: Fields | undefined, names: readonly string[]): Fields =>
  Object.fromEntries(
    Object.entries(fields ?? {}).filter(
      ([name, value]) => value !== null && value !== undefined && !names.includes(name),
    ),
  );
