import { ignore, SharedWork, within } from '../../domain/async.js';
import type { Metric } from '../../domain/http/envd.js';
import type { Guest } from '../guest/guest.js';

const watchedEveryMs = 5000;
/** Each sample wakes the guest, so one that nobody is watching is asked seldom. */
const unwatchedEveryMs = 60_000;
const watchedForMs = 600_000;
const maxSamples = 720;
const answerWaitMs = 1000;
const maxProcFileBytes = 256 << 10;

/** One sandbox's recent use of processor, memory and disk, as its own kernel reports it. */
export class Metrics {
  readonly #samples: Metric[] = [];
  readonly #sampling = new SharedWork<void>();
  #ticks = { busy: 0, all: 0 };
  #sampledAt = Date.now();
  #readAt = -Infinity;

  constructor(
    private readonly guest: Guest,
    private readonly cpuCount: number,
    closed: AbortSignal,
  ) {
    const timer = setInterval(() => {
      const isWatched = Date.now() - this.#readAt < watchedForMs;
      if (isWatched || Date.now() - this.#sampledAt >= unwatchedEveryMs) void this.#sample();
    }, watchedEveryMs).unref();
    closed.addEventListener('abort', () => clearInterval(timer));
  }

  /** Oldest first. The last is current, unless the guest is slow to answer. */
  async read(): Promise<Metric[]> {
    this.#readAt = Date.now();
    if (this.#samples.at(-1)?.timestampUnix !== Math.floor(Date.now() / 1000)) {
      await within(answerWaitMs, 'Sampling', this.#sample()).catch(ignore);
    }
    return this.#samples;
  }

  #sample(): Promise<void> {
    return this.#sampling.run('', () => this.#ask().catch(ignore));
  }

  async #ask(): Promise<void> {
    const { files, ready } = this.guest;
    await ready;
    const read = async (path: string): Promise<string> => (await files.readSmall(path, maxProcFileBytes)).toString();
    const [stat, memory, disk] = await Promise.all([read('/proc/stat'), read('/proc/meminfo'), files.diskUsage()]);
    const bytesOf = (field: string): number =>
      1024 * Number(new RegExp(`^${field}: +(\\d{1,12}) `, 'm').exec(memory)?.[1] ?? 0);
    const columns = (/^cpu((?: +\d{1,15}){8})/.exec(stat)?.[1] ?? '').trim().split(/ +/).map(Number);
    const all = columns.reduce((sum, ticks) => sum + ticks, 0);
    const busy = all - (columns[3] ?? 0) - (columns[4] ?? 0);
    const share = (busy - this.#ticks.busy) / Math.max(1, all - this.#ticks.all);
    this.#ticks = { busy, all };
    this.#sampledAt = Date.now();
    this.#samples.push({
      timestampUnix: Math.floor(this.#sampledAt / 1000),
      cpuCount: this.cpuCount,
      cpuUsedPct: Math.round(10_000 * Math.min(1, Math.max(0, share))) / 100,
      memTotal: bytesOf('MemTotal'),
      memUsed: Math.max(0, bytesOf('MemTotal') - bytesOf('MemAvailable')),
      memCache: bytesOf('Cached'),
      diskUsed: disk.usedBytes,
      diskTotal: disk.totalBytes,
    });
    if (this.#samples.length > maxSamples) this.#samples.shift();
  }
}
