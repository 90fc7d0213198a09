/** Which sandboxes count against each team's quota. A process writes all the changes that have gathered at once. */
import { z } from 'zod';
import { Batches } from '../../domain/async.js';
import { CoppiceError } from '../../domain/errors.js';
import type { Size } from '../../domain/fleet/machine.js';
import { teamLimits, type TeamRecord } from '../../domain/teams/team.js';
import type { ObjectStore } from '../stores/object-store.js';
import { Records } from '../stores/records.js';

const countedSchema = z.tuple([z.string(), z.tuple([z.int(), z.int(), z.number()])]);
type Counted = [cpus: number, memoryMb: number, since: number];

class Tally {
  readonly counted = new Map<string, Counted>();
  cpus = 0;
  memoryMb = 0;
  hasChanged = false;

  constructor(entries: readonly [string, Counted][]) {
    for (const [sandboxId, counted] of entries) this.set(sandboxId, counted);
    this.hasChanged = false;
  }

  set(sandboxId: string, next: Counted | undefined): void {
    const earlier = this.counted.get(sandboxId);
    this.cpus += (next?.[0] ?? 0) - (earlier?.[0] ?? 0);
    this.memoryMb += (next?.[1] ?? 0) - (earlier?.[1] ?? 0);
    this.hasChanged ||= next !== earlier;
    if (next) this.counted.set(sandboxId, next);
    else this.counted.delete(sandboxId);
  }
}

function refusalOf(tally: Tally, team: TeamRecord, count: number, size: Omit<Size, 'diskMb'>): Error | undefined {
  const kinds = [
    ['running sandbox(es)', team.maxSandboxes ?? teamLimits.countedSandboxes, tally.counted.size, count],
    ['processor(s)', team.maxCpus ?? Infinity, tally.cpus, count * size.cpuCount],
    ['MiB of memory', team.maxMemoryMb ?? Infinity, tally.memoryMb, count * size.memoryMb],
  ] as const;
  const [what, most, used, wanted] = kinds.find(([, max, has, more]) => more > 0 && has + more > max) ?? [];
  if (what === undefined) return undefined;
  const cause = `Team ${team.name} has a quota of ${most} ${what}. It uses ${used}, and this needs ${wanted} more`;
  return new CoppiceError('QuotaExceeded', cause);
}

type Change = (tally: Tally) => Error | undefined;

export class Tallies {
  readonly #records: Records<[string, Counted][]>;
  readonly #changes = new Batches<Change, undefined>(async (name, changes) => {
    let outcomes: (Error | undefined)[] = [];
    const applyAll = (current: [string, Counted][] | undefined) => {
      const tally = new Tally(current ?? []);
      outcomes = changes.map((change) => change(tally));
      return tally.hasChanged ? [...tally.counted] : current;
    };
    await this.#records.update(name, applyAll, { replaceDamaged: true });
    return outcomes;
  });

  constructor(store: ObjectStore) {
    this.#records = new Records(store, 'teams/tallies/', z.array(countedSchema));
  }

  /** Counts all of them or none. One that counts already is never refused, nor is any that `isRunning`. */
  add(team: TeamRecord, sandboxIds: readonly string[], size: Omit<Size, 'diskMb'>, isRunning = false): Promise<void> {
    return this.#changes.run(team.name, (tally) => {
      const added = sandboxIds.filter((sandboxId) => !tally.counted.has(sandboxId));
      const refusal = isRunning ? undefined : refusalOf(tally, team, added.length, size);
      for (const sandboxId of refusal ? [] : sandboxIds) {
        tally.set(sandboxId, [size.cpuCount, size.memoryMb, Date.now()]);
      }
      return refusal;
    });
  }

  /** With `before`, it spares any that has been added again since then. */
  remove(name: string, sandboxIds: readonly string[], before = Infinity): Promise<void> {
    return this.#changes.run(name, (tally) => {
      for (const id of sandboxIds) if ((tally.counted.get(id)?.[2] ?? 0) < before) tally.set(id, undefined);
      return undefined;
    });
  }

  async addedBefore(name: string, time: number): Promise<string[]> {
    const counted = (await this.#records.getIfReadable(name)) ?? [];
    return counted.flatMap(([sandboxId, [, , since]]) => (since < time ? sandboxId : []));
  }
}
