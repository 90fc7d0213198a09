/** An episode as a person reads it. */
import { z } from 'zod';
import type { AtifStep } from './atif-steps.js';
import { type Story, toAtif } from './atif.js';
import { episodeViewSchema } from './episode.js';
import type { Fields } from './messages.js';

const entrySchema = z.object({
  /** Counted from 1, so the checkpoint of this number is the guest after it. Absent from what the agent was told. */
  step: z.int().optional(),
  source: z.enum(['system', 'user', 'agent']),
  message: z.string(),
  reasoning: z.string().optional(),
  /** With no output, a call has not been answered. */
  calls: z.array(z.object({ command: z.string(), output: z.string().optional() })),
});
export type TranscriptEntry = z.infer<typeof entrySchema>;

export const transcriptSchema = z.object({
  episode: episodeViewSchema,
  entries: z.array(entrySchema),
  /** What an agent in the guest printed, once it has ended. */
  agentOutput: z.string().optional(),
  verifierCommand: z.string(),
});
export type Transcript = z.infer<typeof transcriptSchema>;

/** An agent in the guest has tools of its own, with any arguments. */
function commandOf(name: string, given: Fields): string {
  const text = given.command ?? given.unparsed;
  return typeof text === 'string' ? text : `${name} ${JSON.stringify(given)}`;
}

function entryOf({ source, message, reasoning_content: reasoning, tool_calls: calls, observation }: AtifStep) {
  const results = observation?.results ?? [];
  // A model may give two calls one id.
  const outputOf = (id: string, at: number) =>
    [results[at], ...results].find((result) => result?.source_call_id === id)?.content;
  return {
    source,
    message: calls ? message : [message, ...results.map(({ content }) => content)].filter(Boolean).join('\n'),
    reasoning,
    calls: (calls ?? []).map(({ tool_call_id: id, function_name: name, arguments: given }, at) => ({
      command: commandOf(name, given),
      output: outputOf(id, at),
    })),
  };
}

export function toTranscript(story: Story, verifierCommand: string): Transcript {
  let taken = 0;
  const entries = toAtif(story, 'compact').steps.map((step) => ({
    step: step.timestamp === undefined ? undefined : ++taken,
    ...entryOf(step),
  }));
  return { episode: story.record.view, entries, agentOutput: story.record.agent.exit?.output, verifierCommand };
}
