import { mkdirSync, readdirSync, readFileSync, rmSync, statSync } from 'node:fs';
import { join } from 'node:path';
import { CoppiceError } from '../../domain/errors.js';
import { EpochIsOver } from '../../domain/sandbox/faults.js';
import { temporarySuffix, writeAtomically } from '../../storage/files.js';

/** Far longer than any activity's deadline. */
const keptMs = 3600_000;

/** For each sandbox that has left this host, the last epoch that may no longer start here. */
export class Fences {
  /** Oldest first. */
  readonly #fences = new Map<string, { epoch: number; at: number }>();

  constructor(private readonly folder: string) {
    mkdirSync(folder, { recursive: true });
    const stored = readdirSync(folder)
      .filter((name) => !name.endsWith(temporarySuffix))
      .map((name) => ({ name, at: statSync(join(folder, name)).mtimeMs }));
    for (const { name, at } of stored.sort((a, b) => a.at - b.at)) {
      this.#fences.set(name, { epoch: Number(readFileSync(join(folder, name), 'utf8')), at });
    }
  }

  /** With no epoch, the sandbox may never start again. */
  raise(sandboxId: string, epoch = Infinity): void {
    if (this.isOver(sandboxId, epoch)) return;
    this.#fences.delete(sandboxId);
    this.#fences.set(sandboxId, { epoch, at: Date.now() });
    for (const [oldest, { at }] of this.#fences) {
      if (Date.now() - at < keptMs) break;
      this.#fences.delete(oldest);
      rmSync(join(this.folder, oldest), { force: true });
    }
    try {
      writeAtomically(join(this.folder, sandboxId), String(epoch));
    } catch {
      // A full disk must not stop a kill. If the worker also restarts, the reconciler removes any stray VM.
    }
  }

  isOver(sandboxId: string, epoch: number): boolean {
    return epoch <= (this.#fences.get(sandboxId)?.epoch ?? 0);
  }

  check(sandboxId: string, epoch: number): void {
    const fence = this.#fences.get(sandboxId)?.epoch ?? 0;
    if (epoch > fence) return;
    throw fence === Infinity
      ? new CoppiceError('SandboxNotFound', `Sandbox ${sandboxId} was killed`)
      : new EpochIsOver(sandboxId, epoch, fence);
  }
}
