import { StringDecoder } from 'node:string_decoder';
import { stripVTControlCharacters } from 'node:util';
import { Mutex } from 'async-mutex';
import { ignore } from '../../domain/async.js';
import { buildLimits, type LogEntry, type StageCall } from '../../domain/templates/build.js';
import type { BuildLogs, NewLogEntry } from '../../storage/catalog/build-logs.js';

const flushEveryMs = 250;
const maxPendingLines = 1000;

/** A guest's text ends up on someone's terminal. */
export const printable = (text: string): string =>
  stripVTControlCharacters(text.slice(0, buildLimits.logLineCharacters)).replace(/(?![\t\n])\p{Cc}/gu, '');

/** One step's part of a build's log. */
export class StepLog {
  readonly #writing = new Mutex();
  readonly #timer = setInterval(() => {
    if (!this.#writing.isLocked()) this.#flush().catch(ignore);
  }, flushEveryMs);
  #pending: NewLogEntry[] = [];
  #isFull = false;
  #hasDropped = false;

  constructor(
    private readonly logs: BuildLogs,
    private readonly call: StageCall,
  ) {}

  say(message: string, level: LogEntry['level'] = 'info', isOutput = false): void {
    this.#pending.push({ at: Date.now(), level, message: printable(message), step: this.call.step, isOutput });
  }

  /** Makes a fast writer wait for the store. */
  async output(lines: readonly string[]): Promise<void> {
    for (const line of lines) {
      if (this.#isFull) break;
      this.say(line, 'info', true);
      if (this.#pending.length >= maxPendingLines) await this.#flush().catch(ignore);
    }
    if (!this.#isFull || this.#hasDropped) return;
    this.#hasDropped = true;
    this.say(`The log has ${buildLimits.logLines} lines, and further output is left out`, 'warn');
  }

  /** Lines that the store refuses are lost: a build does not fail for its log. */
  #flush(): Promise<void> {
    return this.#writing.runExclusive(async () => {
      const entries = this.#pending;
      this.#pending = [];
      if (entries.length > 0) this.#isFull = await this.logs.append(this.call.buildId, entries);
    });
  }

  async close(): Promise<void> {
    clearInterval(this.#timer);
    await this.#flush().catch(ignore);
  }
}

/** Cuts one stream of bytes into lines of bounded length, and drops the blank ones. */
export class Lines {
  readonly #decoder = new StringDecoder();
  #rest = '';

  /** With no data, gives what is left. */
  take(data?: Buffer): string[] {
    const lines = (this.#rest + (data ? this.#decoder.write(data) : '\n')).split(/[\r\n]+/);
    this.#rest = lines.pop()?.slice(0, buildLimits.logLineCharacters) ?? '';
    return lines.filter((line) => line.trim() !== '');
  }
}
