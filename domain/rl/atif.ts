/** Trajectories in Harbor's Agent Trajectory Interchange Format. */
import { CoppiceError } from '../errors.js';
import { observationText, Tokens, type Turn } from './actions.js';
import { rlLimits } from './limits.js';
import type { EpisodeRecord } from './messages.js';

export interface Story {
  readonly record: EpisodeRecord;
  readonly instruction: string;
  readonly systemPrompt?: string;
  readonly turns: readonly Turn[];
}

function agentStep(turn: Turn, promptTokenIds: number[] | undefined) {
  const { calls, observations, prompt, usage, completionTokenIds, logprobs } = turn;
  const metrics = {
    prompt_tokens: usage?.promptTokens ?? (prompt && prompt.shared + prompt.added.length),
    completion_tokens: usage?.completionTokens ?? completionTokenIds?.length,
    prompt_token_ids: promptTokenIds,
    completion_token_ids: completionTokenIds,
    logprobs,
    extra: prompt && !promptTokenIds ? { prompt } : undefined,
  };
  const results = observations.map((observation, at) => ({
    source_call_id: calls[at]?.id,
    content: observationText(observation),
    extra: { exit_code: observation.exitCode, timed_out: observation.timedOut, duration_ms: observation.durationMs },
  }));
  return {
    source: 'agent',
    timestamp: new Date(turn.at).toISOString(),
    message: turn.message ?? '',
    reasoning_content: turn.reasoning,
    ...(calls.length > 0 && {
      tool_calls: calls.map(({ id, name, command, arguments: unparsed }) => ({
        tool_call_id: id,
        function_name: name,
        arguments: command === undefined ? { unparsed } : { command },
      })),
      observation: { results },
    }),
    metrics: Object.values(metrics).some((value) => value !== undefined) ? metrics : undefined,
  };
}

/** Whole prompts grow with the square of the steps, so they are made on request and never stored. */
export function toAtif(
  { record: { view, agent }, instruction, systemPrompt, turns }: Story,
  prompts: 'whole' | 'compact',
) {
  const total = turns.reduce((sum, { prompt }) => sum + (prompt ? prompt.shared + prompt.added.length : 0), 0);
  if (prompts === 'whole' && total > rlLimits.expandedTokenIds) {
    const limit = `more than ${rlLimits.expandedTokenIds}`;
    throw new CoppiceError(
      'BadRequest',
      `The prompts add up to ${total} token ids, ${limit}; ask with ?prompts=compact`,
    );
  }
  const tokens = new Tokens();
  const steps = [
    ...(systemPrompt === undefined ? [] : [{ source: 'system', message: systemPrompt }]),
    { source: 'user', message: instruction },
    ...turns.map((turn) =>
      agentStep(turn, turn.prompt && prompts === 'whole' ? tokens.first(tokens.advance(turn)) : undefined),
    ),
  ];
  return {
    schema_version: 'ATIF-v1.8',
    session_id: view.rootId,
    trajectory_id: view.episodeId,
    agent: { name: agent.name, version: '1', model_name: agent.model },
    steps: steps.map((step, at) => ({ step_id: at + 1, ...step })),
    final_metrics: { total_steps: steps.length },
    extra: {
      task: view.task,
      outcome: view.grade?.outcome ?? null,
      reward: view.grade?.reward ?? null,
      rewards: view.grade?.rewards ?? null,
      graded_step: view.grade?.step ?? null,
      error: view.grade?.error ?? null,
      warning: view.grade?.warning ?? null,
      verifier_output: view.grade?.output ?? null,
      lineage: {
        episode_id: view.episodeId,
        rollout_id: view.rolloutId,
        root_id: view.rootId,
        parent_id: view.parent?.episodeId ?? null,
        inherited_steps: view.parent?.step ?? 0,
        generation: view.generation,
        sandbox_id: view.sandboxId,
      },
    },
  };
}

export type Trajectory = ReturnType<typeof toAtif>;
