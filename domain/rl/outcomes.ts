/** Which outcome and reward an episode gets. Workflows load this, so it has no schemas. */
import type { EpisodeView, Grade, Outcome } from './episode.js';
import { shortMessage } from './excerpts.js';
import type { Baseline, VerifierResult } from './messages.js';
import { followsPolicy } from './policy-facts.js';

export const gradeOf = (step: number, ending: Outcome, result: VerifierResult): Grade => ({
  step,
  outcome: result.rewards ? ending : 'verifier_error',
  ...result,
});

/** Whether the untouched set-up got what this result lacks. Some tasks only ever give a map, with no one reward. */
export const fallsShortOf = (result: VerifierResult, baseline: Baseline): boolean =>
  (result.reward === null && baseline === 'reward') || (result.rewards === null && baseline === 'map');

export const agentErrorOf = (
  step: number,
  { error, output, outputId }: Partial<VerifierResult>,
  reward = 0,
): Grade => ({
  step,
  outcome: 'agent_error',
  reward,
  rewards: { reward },
  error: typeof error === 'string' ? shortMessage(error) : null,
  output,
  outputId,
});

/** Gives an episode that was cut short its outcome. A grade that somebody asked for midway is not that. */
export function withFinalGrade(view: EpisodeView): EpisodeView {
  const { state, reason, grade, nextIndex } = view;
  const isCutShort = followsPolicy(view) ? reason !== null : state === 'failed' && grade?.step !== nextIndex;
  if (!isCutShort) return view;
  return {
    ...view,
    grade: { step: nextIndex, outcome: 'infrastructure_error', reward: null, rewards: null, error: reason },
  };
}

/** A grade that somebody asked for midway is not the result of an episode that then failed. */
export const resultingGrade = ({ reason, grade }: EpisodeView): Grade | null => (reason === null ? grade : null);

/** The grade of an episode that ended by the agent's fault. */
export const finalAgentError = ({ state, reason, grade }: EpisodeView): Grade | undefined =>
  state === 'closed' && reason === null && grade?.outcome === 'agent_error' ? grade : undefined;
