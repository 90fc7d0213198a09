/** What the commands print. Results go to stdout, and everything for a person who is waiting to stderr. */
import { stripVTControlCharacters } from 'node:util';
import type { Command } from 'commander';
import type { JobWatch } from '../client/connection.js';

type Cell = string | number;

/** Names, metadata and errors come from users and guests, and must not steer the terminal. */
export const plain = (cell: Cell): string => String(cell).replace(/\p{Cc}|[\u202a-\u202e\u2066-\u2069]/gu, ' ');

/** The same for text of many lines. Its colours and other escape codes go whole, and its tabs stay. */
export const plainLines = (text: string): string[] =>
  stripVTControlCharacters(text)
    .trimEnd()
    .split(/\r*\n|\r+/)
    .map((line) => line.split('\t').map(plain).join('\t'));

/** JSON itself escapes only the first 32 control characters. */
export const plainJson = (value: unknown, indent?: number): string =>
  JSON.stringify(value, null, indent).replace(
    /[\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g,
    (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, '0')}`,
  );

export const counted = (count: number, noun: string): string => `${count} ${noun}${count === 1 ? '' : 's'}`;

export function sizeText(bytes: number): string {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, bytes)) / 10));
  return power === 0 ? counted(bytes, 'byte') : `${(bytes / 1024 ** power).toFixed(1)} ${'KMGT'.charAt(power - 1)}iB`;
}

export function printTable(rows: readonly (readonly Cell[])[]): void {
  const widths = (rows[0] ?? []).map((_, column) =>
    rows.reduce((most, row) => Math.max(most, plain(row[column] ?? '').length), 0),
  );
  for (const row of rows) {
    console.log(
      row
        .map((cell, column) => plain(cell).padEnd(widths[column] ?? 0))
        .join('  ')
        .trimEnd(),
    );
  }
}

/** `--json` prints the value, and otherwise `show` has its way. */
export function print(command: Command, value: unknown, show: () => void): void {
  if (command.optsWithGlobals<{ json?: true }>().json) console.log(plainJson(value, 2));
  else show();
}

/** One line that is rewritten on a terminal. Elsewhere a new one is printed now and then. */
export class StatusLine {
  #shown = { text: '', at: 0 };

  show(text: string): void {
    if (process.stderr.isTTY) {
      process.stderr.write(`\r${plain(text).slice(0, (process.stderr.columns || 80) - 1)}\x1b[K`);
    } else {
      if (text === this.#shown.text || Date.now() - this.#shown.at < 5000) return;
      console.error(plain(text));
    }
    this.#shown = { text, at: Date.now() };
  }

  clear(): void {
    if (process.stderr.isTTY && this.#shown.text) process.stderr.write('\r\x1b[K');
  }
}

/** Says so only if the work takes more than a second. */
export async function withProgress<Value>(what: string | (() => string), work: Promise<Value>): Promise<Value> {
  const line = new StatusLine();
  const startedAt = Date.now();
  const timer = setInterval(
    () => line.show(`${typeof what === 'string' ? what : what()} (${Math.round((Date.now() - startedAt) / 1000)} s)`),
    1000,
  );
  try {
    return await work;
  } finally {
    clearInterval(timer);
    line.clear();
  }
}

/** Ctrl-C stops the job, and a second one only this program. */
export async function withJobProgress<Value>(what: string, run: (watch: JobWatch) => Promise<Value>): Promise<Value> {
  let text = what;
  const stopping = new AbortController();
  const stop = (): void => stopping.abort(new Error(`${what} was stopped`));
  const onProgress: JobWatch['onProgress'] = ({ done, total }) => {
    text = `${what}: ${done} of ${total}`;
  };
  process.once('SIGINT', stop);
  try {
    return await withProgress(() => text, run({ onProgress, signal: stopping.signal }));
  } finally {
    process.off('SIGINT', stop);
  }
}
