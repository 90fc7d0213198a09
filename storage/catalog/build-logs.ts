import { z } from 'zod';
import { buildLimits, type LogEntry, logEntrySchema } from '../../domain/templates/build.js';
import type { ObjectStore } from '../stores/object-store.js';
import { Records } from '../stores/records.js';

export const logsPrefix = 'builds/logs/';
const pageLines = 100;

/** An entry of a command's output, which is dropped once the log is full. */
export type NewLogEntry = LogEntry & { readonly isOutput?: boolean };

/** Each build's log, in pages of equal length, so that reading from any offset is one request. */
export class BuildLogs {
  readonly #pages: Records<LogEntry[]>;

  constructor(private readonly store: ObjectStore) {
    this.#pages = new Records(store, logsPrefix, z.array(logEntrySchema));
  }

  /** Up to the end of the page that `offset` is in. */
  async read(buildId: string, offset: number): Promise<LogEntry[]> {
    const page = await this.#pages.get(`${buildId}/${Math.floor(offset / pageLines)}`);
    return page?.slice(offset % pageLines) ?? [];
  }

  /** Returns whether the log is now full. */
  async append(buildId: string, entries: readonly NewLogEntry[]): Promise<boolean> {
    let page = Math.max(0, (await this.store.list(`${logsPrefix}${buildId}/`)).length - 1);
    const isFull = (): boolean => page * pageLines >= buildLimits.logLines;
    for (let rest = entries; rest.length > 0;) {
      let taken = 0;
      await this.#pages.update(`${buildId}/${page}`, (current = []) => {
        if (isFull()) rest = rest.filter(({ isOutput }) => !isOutput);
        taken = Math.min(rest.length, pageLines - current.length);
        return taken === 0 ? undefined : [...current, ...rest.slice(0, taken).map((e) => logEntrySchema.parse(e))];
      });
      rest = rest.slice(taken);
      if (rest.length > 0) page++;
    }
    return isFull();
  }
}
