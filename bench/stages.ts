import type { Samples } from './rows.js';

type Totals = Map<string, { sum: number; count: number }>;

/** Of the VMM and FUSE, in the order in which a call goes through them. */
const inVmm = ['freeze', 'copy', 'capture', 'restore', 'wake', 'command'];

/** What the host says that its stages took, from its metrics. */
export class Stages {
  #before: Totals = new Map();

  constructor(private readonly hostMonitorPort: number) {}

  async #read(): Promise<Totals> {
    const text = await (await fetch(`http://127.0.0.1:${this.hostMonitorPort}/metrics`)).text();
    const totals: Totals = new Map();
    for (const [, field, stage = '', value] of text.matchAll(
      /^coppice_stage_seconds_(sum|count)\{.*stage="(\w+)".*\} (\S+)$/gm,
    )) {
      const { sum = 0, count = 0 } = totals.get(stage) ?? {};
      totals.set(stage, field === 'sum' ? { sum: Number(value), count } : { sum, count: Number(value) });
    }
    return totals;
  }

  async begin(): Promise<void> {
    this.#before = await this.#read();
  }

  /** A stage that ran twice side by side, as a fork's restores do, counts as their mean. */
  async end(samples: Samples, name: string, totalMs: number): Promise<void> {
    const after = await this.#read();
    let insideMs = 0;
    for (const stage of [...inVmm, 'network', 'standstill']) {
      const now = after.get(stage);
      const then = this.#before.get(stage) ?? { sum: 0, count: 0 };
      if (!now || now.count === then.count) continue;
      const ms = (1000 * (now.sum - then.sum)) / (now.count - then.count);
      samples.add(`${name}: ${stage}`, ms);
      if (inVmm.includes(stage)) insideMs += ms;
    }
    samples.add(`${name}: outside`, totalMs - insideMs);
  }
}
