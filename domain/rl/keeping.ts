/** Which episodes' checkpoints outlive them, and what to say of one that is missing. Workflows load this. */
import { CoppiceError } from '../errors.js';
import type { EpisodeOptions, EpisodeView } from './episode.js';
import { rlLimits } from './limits.js';
import type { EpisodeCheckpoint } from './messages.js';
import { resultingGrade } from './outcomes.js';
import { followsPolicy } from './policy-facts.js';

const defaultKeepSeconds = 7 * 86400;

export const hasPassed = (reward: number | null | undefined): boolean => (reward ?? 0) >= 1;

/** Of an episode that is ending as `ended` says. Nothing if it is not to be kept. */
export function keptUntilOf(options: EpisodeOptions, ended: EpisodeView): string | undefined {
  const { keep = 'none', keepSeconds = defaultKeepSeconds } = options;
  const ownGrade = ended.grade?.step === ended.nextIndex ? ended.grade : null;
  const grade = followsPolicy(ended) ? resultingGrade(ended) : ownGrade;
  if (keep === 'none' || (keep === 'failed' && hasPassed(grade?.reward))) return undefined;
  return new Date(Date.now() + 1000 * keepSeconds).toISOString();
}

export const isKept = ({ keptUntil }: { readonly keptUntil?: string | null }): boolean =>
  Date.parse(keptUntil ?? '') > Date.now();

/** Why an episode that has ended cannot be entered again. */
export function notKept({ episodeId, keptUntil, reason }: EpisodeView): CoppiceError {
  const cause =
    keptUntil === undefined
      ? `has ended${reason ? `: ${reason.replace(/\.$/, '')}` : ''}. Its checkpoints were not kept; see the option keep`
      : `was kept until ${keptUntil}. Its checkpoints have expired, and no step remains`;
  return new CoppiceError('WrongState', `Episode ${episodeId} ${cause}`);
}

/** The newest at that step. */
export function checkpointAt(checkpoints: readonly EpisodeCheckpoint[], step: number): EpisodeCheckpoint {
  const found = checkpoints.findLast((checkpoint) => checkpoint.step === step);
  if (found) return found;
  const steps = checkpoints.map((checkpoint) => checkpoint.step);
  const [nearest] = steps.toSorted((a, b) => Math.abs(a - step) - Math.abs(b - step));
  const isPushedOut = steps.length >= rlLimits.checkpoints && step < (steps[1] ?? 0);
  const cause = isPushedOut
    ? `The checkpoint of step ${step} has expired, since an episode has only its first and its last ${rlLimits.checkpoints - 1}`
    : `Step ${step} has no checkpoint`;
  const remedy = nearest === undefined ? 'No step has one' : `The nearest step that has one is ${nearest}`;
  throw new CoppiceError('WrongState', `${cause}. ${remedy}`);
}
