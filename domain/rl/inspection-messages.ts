/** What the workflows in workflows/inspection take. Workflows load this, so it has no schemas. */
import type { Grade } from './episode.js';
import type { Blame, Regrade } from './inspection.js';

export interface InspectionInput {
  readonly episodeId: string;
  /** Of the episode's task with corrected tests, which are then the ones that grade. */
  readonly correctedTaskId?: string;
}

export interface StepInput extends InspectionInput {
  readonly step: number;
}

export interface RangeInput extends InspectionInput {
  readonly from: number;
  readonly to: number;
}

/** The workflows that a caller waits for, by type. */
export interface Inspections {
  branchKeptEpisode: { input: StepInput & { count: number; key: string }; result: string[] };
  /** With a `regradeId`, the grade becomes the episode's. */
  gradeEpisode: { input: StepInput & { regradeId?: string }; result: Grade };
  forkEpisode: {
    input: StepInput & { timeoutSeconds: number };
    result: { sandboxId: string; user: string; rcFile: string };
  };
  /** Gives the name of a scratch object. */
  diffEpisode: { input: RangeInput & { path: string }; result: string };
}

export interface BlameInput extends RangeInput {
  readonly concurrency: number;
}

export interface RegradeInput {
  readonly rolloutId: string;
  /** Of the record that says which episodes, and with which tests. */
  readonly regradeId: string;
  readonly concurrency: number;
  /** From the run before. `cursor` counts the rollout's finished groups. */
  readonly carried?: { readonly cursor: number; readonly counts: Regrade };
}

/** `grades` are by rising step. A verifier that gives no reward differs from one that gives any. */
export function changesIn(grades: readonly Grade[]): Blame['changes'] {
  return grades.flatMap(({ step, reward }, at) => {
    const last = grades[at - 1];
    return last && last.reward !== reward ? { step, since: last.step, before: last.reward, after: reward } : [];
  });
}
