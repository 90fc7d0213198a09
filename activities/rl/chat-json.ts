/** JSON as chat servers write it, and as they will read it. */
import { parseJson } from '../../domain/rl/any-json.js';
import type { Fields } from '../../domain/rl/messages.js';

export { isObject, parseJson, portable } from '../../domain/rl/any-json.js';

const pythonNumbers: Readonly<Record<string, string>> = { NaN: 'null', Infinity: '1e999', '-Infinity': '-1e999' };

/** Also takes the numbers that Python writes and JSON lacks. */
export function parseBody(text: string): unknown {
  let isInString = false;
  const mend = (token: string): string => {
    if (token === '"') isInString = !isInString;
    return isInString ? token : (pythonNumbers[token] ?? token);
  };
  return parseJson(text) ?? parseJson(text.replace(/\\.|"|NaN|-?Infinity/g, mend));
}

export const without = (fields: Fields | undefined, names: readonly string[]): Fields =>
  Object.fromEntries(
    Object.entries(fields ?? {}).filter(
      ([name, value]) => value !== null && value !== undefined && !names.includes(name),
    ),
  );
