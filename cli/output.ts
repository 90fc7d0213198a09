/** What the commands print. Results go to stdout, and everything for a person who is waiting to stderr. */
import type { Command } from 'commander';

type Cell = string | number;

/** Names, metadata and errors come from users and guests, and must not steer the terminal. */
export const plain = (cell: Cell): string => String(cell).replace(/\p{Cc}|[\u202a-\u202e\u2066-\u2069]/gu, ' ');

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
  if (command.optsWithGlobals<{ json?: true }>().json) console.log(JSON.stringify(value, null, 2));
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
