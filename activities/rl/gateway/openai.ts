/** OpenAI's chat completions. */
import { z } from 'zod';
import { checked } from '../../../domain/checked.js';
import { longListOf } from '../../../domain/long-lists.js';
import type { Action, Fields } from '../../../domain/rl/messages.js';
import { type AgentAction, callsOf, type Dialect, tokenCountsOf } from './dialect.js';

/** The model's server would fetch any other address, for a guest that may have no network. */
const inlineImage = z.string().startsWith('data:', 'an image must be a data: URL');

const partSchema = z.discriminatedUnion('type', [
  z.object({ type: z.literal('text'), text: z.string() }),
  z.object({ type: z.literal('image_url'), image_url: z.object({ url: inlineImage, detail: z.string().nullish() }) }),
]);

const messageSchema = z.object({
  role: z.enum(['system', 'developer', 'user', 'assistant', 'tool']),
  content: z.union([z.string(), longListOf(partSchema)], 'must be text, or parts with text or a data: image').nullish(),
  name: z.string().nullish(),
  reasoning_content: z.string().nullish(),
  reasoning: z.string().nullish(),
  tool_call_id: z.string().nullish(),
  tool_calls: longListOf(
    z.object({
      id: z.string(),
      type: z.literal('function').default('function'),
      function: z.object({ name: z.string(), arguments: z.string() }),
      extra_content: z.unknown().optional(),
    }),
  ).nullish(),
});

/** Any other field is dropped: a seed would give every fork one sample, and some make a server load files or search. */
const requestSchema = z.object({
  messages: longListOf(messageSchema).refine((list) => list.length > 0, 'may not be empty'),
  tools: longListOf(
    z.object({ type: z.literal('function'), function: z.looseObject({ name: z.string() }) }),
  ).optional(),
  tool_choice: z.unknown().optional(),
  parallel_tool_calls: z.boolean().optional(),
  response_format: z.unknown().optional(),
  stop: z.union([z.string(), longListOf(z.string())]).optional(),
  max_tokens: z.int().optional(),
  max_completion_tokens: z.int().optional(),
  temperature: z.number().optional(),
  top_p: z.number().optional(),
  top_k: z.int().optional(),
  presence_penalty: z.number().optional(),
  frequency_penalty: z.number().optional(),
  reasoning_effort: z.string().optional(),
  n: z.literal(1, 'must be 1; branch the episode for more samples').optional(),
});

const withoutNulls = (fields: Fields): Fields =>
  Object.fromEntries(Object.entries(fields).filter(([name, value]) => name === 'content' || value !== null));

export function messageOfAction(action: Action) {
  const calls = callsOf(action).map(({ id, name, arguments: text = '', extras }) => ({
    ...extras,
    id,
    type: 'function',
    function: { name, arguments: text },
  }));
  return {
    role: 'assistant',
    content: action.message ?? '',
    reasoning_content: action.reasoning,
    tool_calls: calls.length > 0 ? calls : undefined,
  };
}

function usageOf(action: Action) {
  const { prompt, completion } = tokenCountsOf(action);
  return { prompt_tokens: prompt, completion_tokens: completion, total_tokens: prompt + completion };
}

const finishOf = ({ finishReason, calls }: Action): string =>
  finishReason ?? (calls.length > 0 ? 'tool_calls' : 'stop');

const headOf = ({ sampleId }: AgentAction, model: string, object: string) => ({
  id: `chatcmpl-${sampleId}`,
  object,
  created: Math.floor(Date.now() / 1000),
  model,
});

export const openAi: Dialect = {
  read(body) {
    const request = checked(requestSchema, body);
    return { ...request, messages: request.messages.map(withoutNulls), n: undefined };
  },

  reply: (action, model) => ({
    ...headOf(action, model, 'chat.completion'),
    choices: [{ index: 0, message: messageOfAction(action), finish_reason: finishOf(action) }],
    usage: usageOf(action),
  }),

  stream(action, model) {
    const head = headOf(action, model, 'chat.completion.chunk');
    const message = messageOfAction(action);
    const delta = { ...message, tool_calls: message.tool_calls?.map((call, index) => ({ ...call, index })) };
    const chunks = [
      { ...head, choices: [{ index: 0, delta, finish_reason: null }] },
      { ...head, choices: [{ index: 0, delta: {}, finish_reason: finishOf(action) }], usage: usageOf(action) },
    ];
    return [...chunks.map((chunk) => JSON.stringify(chunk)), '[DONE]'].map((data) => `data: ${data}\n\n`).join('');
  },

  error: ({ status, message, isOverflow }) => ({
    error: {
      message: isOverflow ? `This model's maximum context length is exceeded. ${message}` : message,
      type: status >= 500 ? 'server_error' : 'invalid_request_error',
      code: isOverflow ? 'context_length_exceeded' : null,
    },
  }),
};
