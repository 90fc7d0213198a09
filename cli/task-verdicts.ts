import type { Result } from '../domain/rl/rollout.js';

type Run = Pick<Result, 'reward' | 'outcome' | 'error' | 'warning'>;

export interface Judgement {
  readonly verdict: 'valid' | 'no solution' | 'broken' | 'trivial' | 'flaky';
  readonly oracle: (number | null)[];
  readonly noop: (number | null)[];
  /** The first error or warning of its episodes. */
  readonly cause: string | null;
}

const passes = ({ reward }: Run): boolean => reward !== null && reward >= 1;
const varies = (runs: readonly Run[]): boolean => new Set(runs.map(({ reward }) => reward)).size > 1;

function verdictOf(oracle: readonly Run[], noop: readonly Run[]): Judgement['verdict'] {
  if (oracle.length > 0 && !oracle.some(passes)) return 'broken';
  if (noop.every(({ reward }) => reward === null)) return 'broken';
  if (noop.every(passes)) return 'trivial';
  if (varies(oracle) || varies(noop)) return 'flaky';
  return oracle.length > 0 ? 'valid' : 'no solution';
}

/** From a task's episodes with the oracle, of which there are none if it has no solution, and with the no-op. */
export function judgeTask(oracle: readonly Run[], noop: readonly Run[]): Judgement {
  const remarkable = [...oracle, ...noop].find(({ error, warning }) => (error ?? warning) !== null);
  return {
    verdict: verdictOf(oracle, noop),
    oracle: oracle.map(({ reward }) => reward),
    noop: noop.map(({ reward }) => reward),
    cause: remarkable ? `${remarkable.outcome}: ${remarkable.error ?? remarkable.warning ?? ''}` : null,
  };
}
