/** Reading a pipe waits for a writer, and a device may have no end. Only what the user has named may be either. */
import { type Stats, statSync } from 'node:fs';

export const isSpecial = (facts: Stats): boolean => !facts.isFile() && !facts.isDirectory() && !facts.isSymbolicLink();

function kindOf(facts: Stats): string {
  if (facts.isDirectory()) return 'a folder';
  if (facts.isFIFO()) return 'a pipe';
  return facts.isSocket() ? 'a socket' : 'a device';
}

export const notAFile = (name: string, facts: Stats): string => `${name} is ${kindOf(facts)}, not a regular file`;

/** A link to one will do. */
export function requireFile(path: string, name = path): Stats {
  const facts = statSync(path);
  if (!facts.isFile()) throw new Error(notAFile(name, facts));
  return facts;
}
