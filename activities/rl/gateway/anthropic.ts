/** Anthropic's messages. No server gives token ids on that route, so each call is put into OpenAI's form. */
import { z } from 'zod';
import { checked } from '../../../domain/checked.js';
import { longListOf } from '../../../domain/long-lists.js';
import type { Action, Fields } from '../../../domain/rl/messages.js';
import { isObject, parseJson } from '../chat-json.js';
import { type AgentAction, callsOf, type Dialect, tokenCountsOf } from './dialect.js';

const textBlock = z.object({ type: z.literal('text'), text: z.string() });
const imageBlock = z.object({
  type: z.literal('image'),
  source: z.object({ type: z.literal('base64'), media_type: z.string().regex(/^image\/\w+$/), data: z.string() }),
});

/** A string stands for one block of text. */
const listOf = <Block extends z.ZodType>(block: Block) =>
  z.preprocess((given) => (typeof given === 'string' ? [{ type: 'text', text: given }] : given), longListOf(block));

/** These have no form in a chat completion, and would stay in the agent's history. */
const unsentBlock = z
  .object({ type: z.enum(['document', 'tool_reference']), tool_name: z.string().optional() })
  .transform(({ type, tool_name: name }) => ({ type: 'text', text: name ?? `[${type} omitted]` }) as const);

const blockSchema = z.discriminatedUnion('type', [
  textBlock,
  imageBlock,
  unsentBlock,
  z.object({ type: z.literal('thinking'), thinking: z.string() }),
  z.object({ type: z.literal('redacted_thinking') }),
  z.object({ type: z.literal('tool_use'), id: z.string(), name: z.string(), input: z.unknown() }),
  z.object({
    type: z.literal('tool_result'),
    tool_use_id: z.string(),
    content: listOf(z.discriminatedUnion('type', [textBlock, imageBlock, unsentBlock])).nullish(),
  }),
]);
type Block = z.infer<typeof blockSchema>;

const requestSchema = z.object({
  system: listOf(textBlock).optional(),
  messages: longListOf(
    z.object({ role: z.enum(['user', 'assistant', 'system']), content: listOf(blockSchema) }),
  ).refine((list) => list.length > 0, 'may not be empty'),
  tools: longListOf(
    z.object({ name: z.string(), description: z.string().nullish(), input_schema: z.unknown().optional() }),
  ).optional(),
  tool_choice: z.object({ type: z.enum(['auto', 'any', 'none', 'tool']), name: z.string().optional() }).optional(),
  stop_sequences: longListOf(z.string()).optional(),
  max_tokens: z.int().optional(),
  temperature: z.number().optional(),
  top_p: z.number().optional(),
  top_k: z.int().optional(),
});
type Request = z.infer<typeof requestSchema>;

const ofType = <Type extends Block['type']>(blocks: readonly Block[], type: Type) =>
  blocks.filter((block): block is Extract<Block, { type: Type }> => block.type === type);

const textOf = (blocks: readonly Block[]): string =>
  ofType(blocks, 'text')
    .map(({ text }) => text)
    .join('\n\n');

function assistantMessage(blocks: readonly Block[]): Fields {
  const calls = ofType(blocks, 'tool_use').map(({ id, name, input }) => ({
    id,
    type: 'function',
    function: { name, arguments: JSON.stringify(input ?? {}) },
  }));
  const thoughts = ofType(blocks, 'thinking').map(({ thinking }) => thinking);
  return {
    role: 'assistant',
    content: textOf(blocks),
    ...(thoughts.length > 0 && { reasoning_content: thoughts.join('') }),
    ...(calls.length > 0 && { tool_calls: calls }),
  };
}

/** A tool's message cannot hold an image, and many templates refuse a system message that is not the first. */
function userMessages(blocks: readonly Block[]): Fields[] {
  const results = ofType(blocks, 'tool_result');
  const messages = results.map(({ tool_use_id: id, content }) => ({
    role: 'tool',
    tool_call_id: id,
    content: textOf(content ?? []),
  }));
  const images = ofType([...results.flatMap(({ content }) => content ?? []), ...blocks], 'image').map(({ source }) => ({
    type: 'image_url',
    image_url: { url: `data:${source.media_type};base64,${source.data}` },
  }));
  const text = textOf(blocks);
  if (images.length > 0) return [...messages, { role: 'user', content: [...images, { type: 'text', text }] }];
  return text === '' && messages.length > 0 ? messages : [...messages, { role: 'user', content: text }];
}

/** A tool with no schema is one that Anthropic's own servers would run. */
function toolsOf({ tools = [], tool_choice: choice }: Request): Fields {
  const functions = tools
    .filter(({ input_schema: schema }) => schema !== undefined)
    .map(({ name, description, input_schema: parameters }) => ({
      type: 'function',
      function: { name, description: description ?? undefined, parameters },
    }));
  if (functions.length === 0) return {};
  const choices = {
    auto: 'auto',
    any: 'required',
    none: 'none',
    tool: { type: 'function', function: { name: choice?.name } },
  };
  return { tools: functions, tool_choice: choice && choices[choice.type] };
}

function blocksOf(action: Action) {
  const { reasoning, message } = action;
  const uses = callsOf(action).map(({ id, name, arguments: text = '' }) => {
    const input = parseJson(text);
    return { type: 'tool_use', id, name, input: isObject(input) ? input : { unparsed: text } } as const;
  });
  return [
    ...(reasoning ? [{ type: 'thinking', thinking: reasoning, signature: '' } as const] : []),
    ...(message ? [{ type: 'text', text: message } as const] : []),
    ...uses,
  ];
}

function stopReasonOf({ finishReason, calls }: Action): string {
  if (finishReason === 'length') return 'max_tokens';
  return calls.length > 0 ? 'tool_use' : 'end_turn';
}

function replyOf(action: AgentAction, model: string) {
  const { prompt, completion } = tokenCountsOf(action);
  return {
    id: `msg_${action.sampleId}`,
    type: 'message',
    role: 'assistant',
    model,
    content: blocksOf(action),
    stop_reason: stopReasonOf(action),
    stop_sequence: null,
    usage: { input_tokens: prompt, output_tokens: completion },
  };
}

/** Each block starts empty, and one delta fills it. */
function startAndDeltaOf(block: ReturnType<typeof blocksOf>[number]): [object, object] {
  switch (block.type) {
    case 'thinking':
      return [
        { ...block, thinking: '' },
        { type: 'thinking_delta', thinking: block.thinking },
      ];
    case 'text':
      return [
        { ...block, text: '' },
        { type: 'text_delta', text: block.text },
      ];
    case 'tool_use':
      return [
        { ...block, input: {} },
        { type: 'input_json_delta', partial_json: JSON.stringify(block.input) },
      ];
  }
}

export const anthropic: Dialect = {
  read(body) {
    const request = checked(requestSchema, body);
    const { system, messages, stop_sequences: stop, max_tokens, temperature, top_p, top_k } = request;
    const conversation = [
      ...(system ? [{ role: 'system', content: textOf(system) }] : []),
      ...messages.flatMap(({ role, content }) =>
        role === 'assistant' ? [assistantMessage(content)] : userMessages(content),
      ),
    ];
    return { messages: conversation, ...toolsOf(request), stop, max_tokens, temperature, top_p, top_k };
  },

  reply: replyOf,

  stream(action, model) {
    const { content, stop_reason, usage, ...message } = replyOf(action, model);
    const ofBlocks = content.map(startAndDeltaOf).flatMap(([start, delta], index) => [
      { type: 'content_block_start', index, content_block: start },
      { type: 'content_block_delta', index, delta },
      { type: 'content_block_stop', index },
    ]);
    const empty = { ...message, content: [], stop_reason: null, usage: { ...usage, output_tokens: 0 } };
    const events = [
      { type: 'message_start', message: empty },
      ...ofBlocks,
      { type: 'message_delta', delta: { stop_reason, stop_sequence: null }, usage },
      { type: 'message_stop' },
    ];
    return events.map((event) => `event: ${event.type}\ndata: ${JSON.stringify(event)}\n\n`).join('');
  },

  error: ({ status, message, isOverflow }) => ({
    type: 'error',
    error: {
      type: status >= 500 ? 'api_error' : 'invalid_request_error',
      message: isOverflow ? `prompt is too long: ${message}` : message,
    },
  }),
};
