/** What JSON must be like before anything else reads it. */
import { CoppiceError } from './errors.js';
import { limits } from './limits.js';
import { abridged, isWellFormed } from './text.js';

/** As Temporal and the store encode it: a control character takes six bytes, and `1e20` twenty-one. */
export const jsonBytes = (value: unknown): number => Buffer.byteLength(JSON.stringify(value));

const [quote, backslash, ...openers] = Buffer.from('"\\,[{');

/** About how many values a JSON text has, found without building them: millions take seconds to parse. */
export function countValues(json: Buffer): number {
  let count = 1;
  let isInText = false;
  for (let at = 0; at < json.length; at++) {
    const byte = json[at] ?? 0;
    if (byte === backslash) at++;
    else if (byte === quote) isInText = !isInText;
    else if (!isInText && openers.includes(byte)) count++;
  }
  return count;
}

/** Throws for the first part that is nested too deeply, or of which `faultOf` has something to say. */
function inspect(root: unknown, faultOf?: (text: string, isKey: boolean) => string | undefined): void {
  const path: (string | number)[] = [];
  const refuseIf = (fault: string | undefined): void => {
    if (fault !== undefined) {
      throw new CoppiceError('BadRequest', `${abridged(path.join('.'), 80) || 'body'}: ${fault}`);
    }
  };
  const visit = (value: unknown): void => {
    if (typeof value === 'string') refuseIf(faultOf?.(value, false));
    if (typeof value !== 'object' || value === null) return;
    if (path.length >= limits.jsonDepth) refuseIf(`is nested more than ${limits.jsonDepth} deep`);
    for (const key of Array.isArray(value) ? value.keys() : Object.keys(value)) {
      path.push(key);
      if (typeof key === 'string') refuseIf(faultOf?.(key, true));
      visit((value as Record<string | number, unknown>)[key]);
      path.pop();
    }
  };
  visit(root);
}

/** `JSON.parse` takes any depth, but `JSON.stringify` runs out of stack at a few thousand. */
export function requireShallow(value: unknown): void {
  inspect(value);
}

/** Also refuses text that is not Unicode, unless told not to, and the key that objects cannot hold as data. */
export function requirePlain(value: unknown, allowsHalfPairs = false): void {
  inspect(value, (text, isKey) => {
    if (isKey && text === '__proto__') return 'may not be a key';
    return allowsHalfPairs || isWellFormed(text) ? undefined : 'holds half of a surrogate pair, which is not Unicode';
  });
}
