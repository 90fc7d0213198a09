import { statSync } from 'node:fs';
import { homedir } from 'node:os';
import { dirname, join, resolve } from 'node:path';
import { parse, TomlError } from 'smol-toml';
import { readNamedText } from '../client/text-files.js';
import { configKeys, kindOf, variableFor } from '../domain/process/config.js';
import { messageOf } from '../domain/errors.js';
import { didYouMean } from './suggest.js';

const maxFileBytes = 1 << 20;

export const fileKeyFor = (key: string): string => variableFor(key).replace('COPPICE_', '').toLowerCase();

function readTable(path: string): Record<string, unknown> {
  try {
    if (statSync(path).size > maxFileBytes) throw new Error('it is larger than 1 MiB');
    return parse(readNamedText(path));
  } catch (cause) {
    // Without the parser's excerpt, which may show a secret.
    const fault = cause instanceof TomlError ? `line ${cause.line}: ${cause.message.split('\n')[0] ?? ''}` : undefined;
    throw new Error(`Cannot read the settings in ${path}: ${fault ?? messageOf(cause)}`, { cause });
  }
}

const isText = (value: unknown): value is string => typeof value === 'string';

/** The file's settings by key, as the text that their variables would hold. */
export function readConfigFile(path: string): Record<string, string> {
  const entries = Object.entries(readTable(path)).map(([name, value]) => {
    const key = configKeys.find((known) => fileKeyFor(known) === name);
    if (key === undefined) {
      throw new Error(`${path} has the unknown setting '${name}'.${didYouMean(name, configKeys.map(fileKeyFor))}`);
    }
    const kind = kindOf(key);
    if (kind === 'path' && isText(value) && value !== '' && !value.includes('://')) {
      return [key, value.startsWith('~/') ? join(homedir(), value.slice(2)) : resolve(dirname(path), value)];
    }
    if (kind === 'list' && Array.isArray(value) && value.every(isText)) return [key, value.join()];
    if (isText(value) || typeof value === kind) return [key, String(value)];
    const wanted = { number: 'a number', boolean: 'true or false', list: 'a list of strings' }[kind as string];
    throw new Error(`Bad setting. ${name} in ${path}: must be ${wanted ?? 'a string, in quotes'}`);
  });
  return Object.fromEntries(entries) as Record<string, string>;
}
