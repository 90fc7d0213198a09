/** The names of a checkpoint after a step. They say all that a restarted worker needs to know of it. */
import type { Placed } from '../../domain/sandbox/host-calls.js';

export interface StepPin {
  readonly name: string;
  readonly episodeId: string;
  readonly sandboxId: string;
  readonly snapshotId: string;
  /** How many steps had been taken. */
  readonly step: number;
}

/** A sandbox takes each step once, so a repeat gets the same names. With the epoch, no two hosts make the same snapshot. */
export function stepPinOf(episodeId: string, { sandboxId, placement }: Placed, step: number): StepPin {
  const snapshotId = `${sandboxId}e${placement.epoch}t${step}`;
  return { name: `step-${episodeId}-${snapshotId}`, episodeId, sandboxId, snapshotId, step };
}

export const stepOfSnapshot = (snapshotId: string): number => Number(/t(\d+)$/.exec(snapshotId)?.[1]);

/** Nothing for any other kind of pin. */
export function parseStepPin(name: string): StepPin | undefined {
  const [, episodeId, snapshotId, sandboxId] = /^step-(\w+)-((\w+)e\d+t\d+)$/.exec(name) ?? [];
  if (!episodeId || !snapshotId || !sandboxId) return undefined;
  return { name, episodeId, sandboxId, snapshotId, step: stepOfSnapshot(snapshotId) };
}
