import { mkdirSync, readdirSync, readFileSync, rmSync } from 'node:fs';
import { join, parse } from 'node:path';
import { z } from 'zod';
import { messageOf } from '../../domain/errors.js';
import type { CaptureCall, CaptureOutcome } from '../../domain/sandbox/host-calls.js';
import { temporarySuffix, writeAtomically } from '../../storage/files.js';
import type { VmRecord } from '../vmm/vms.js';

export interface JournalEntry {
  readonly format: 1;
  readonly call: CaptureCall;
  /** The VM that is captured. */
  readonly source: VmRecord;
  /** The storage daemon's. An entry that another one left unfinished is about VMs that are gone. */
  readonly instance: string;
  /** The snapshot of a hint, which this fork has adopted in place of taking one. */
  readonly adoptedId?: string;
  readonly outcome?: CaptureOutcome;
}

export const snapshotIdOf = ({ call, adoptedId }: JournalEntry): string => adoptedId ?? call.operationId;

const suffixes = { workflow: '', step: '.step', hint: '.hint' };
const sandboxOfFile = (name: string): string => parse(name).name;

/** A step's or a hint's capture has its own entry, or it would hide one that the sandbox's workflow may yet repeat. */
function fileOf({ sandboxId, stepPin, isHinted }: CaptureCall): string {
  if (isHinted) return sandboxId + suffixes.hint;
  return sandboxId + (stepPin ? suffixes.step : suffixes.workflow);
}

/** What is used of an entry before its capture runs. A fault in the rest fails only that capture. */
const entrySchema = (sandboxId: string) =>
  z.object({
    format: z.literal(1),
    call: z.object({
      sandboxId: z.literal(sandboxId),
      operationId: z.string(),
      sequence: z.number(),
      placement: z.object({ epoch: z.number() }),
      childIds: z.array(z.string()),
    }),
    source: z.object({ vmId: z.string(), tenant: z.object({ machine: z.object({}) }) }),
    instance: z.string(),
  });

/** Each sandbox's latest capture, written before its VM is touched, so that a restarted worker can finish it. */
export class CaptureJournal {
  readonly #entries = new Map<string, JournalEntry>();
  /** The entries that were damaged or of a newer release at the start, each with the cause. They are dropped. */
  readonly unreadable = new Map<string, string>();

  constructor(private readonly folder: string) {
    mkdirSync(folder, { recursive: true });
    for (const name of readdirSync(folder)) {
      if (name.endsWith(temporarySuffix)) continue;
      try {
        const entry: unknown = JSON.parse(readFileSync(join(folder, name), 'utf8'));
        const { error } = entrySchema(sandboxOfFile(name)).safeParse(entry);
        if (error) throw new Error(z.prettifyError(error));
        this.#entries.set(name, entry as JournalEntry);
      } catch (error) {
        this.unreadable.set(sandboxOfFile(name), messageOf(error));
        this.#remove(name);
      }
    }
  }

  /** The latest in the call's sequence. */
  find(call: CaptureCall): JournalEntry | undefined {
    return this.#entries.get(fileOf(call));
  }

  unfinished(): JournalEntry[] {
    return [...this.#entries.values()].filter((entry) => !entry.outcome);
  }

  write(entry: JournalEntry): void {
    writeAtomically(join(this.folder, fileOf(entry.call)), JSON.stringify(entry));
    this.#entries.set(fileOf(entry.call), entry);
  }

  /** The work is done, so a full disk must not turn it into a failure. */
  finish(entry: JournalEntry, outcome: CaptureOutcome): void {
    try {
      this.write({ ...entry, outcome });
    } catch {
      // Only a workflow repeats a call. Any other entry that looked unfinished would be taken up after its snapshot had gone.
      if (fileOf(entry.call) !== entry.call.sandboxId) this.delete(entry.call);
      this.#entries.set(fileOf(entry.call), { ...entry, outcome });
    }
  }

  delete(call: CaptureCall): void {
    this.#remove(fileOf(call));
  }

  deleteAllOf(sandboxId: string): void {
    for (const suffix of Object.values(suffixes)) this.#remove(sandboxId + suffix);
  }

  #remove(name: string): void {
    this.#entries.delete(name);
    rmSync(join(this.folder, name), { force: true, recursive: true });
  }
}
