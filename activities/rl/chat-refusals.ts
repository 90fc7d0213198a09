/** What chat servers mean when they give no completion. test/unit/chat-refusals.test.js has their words in full. */
import { isObject } from './chat-json.js';
import type { Reply } from './chat-server.js';

const maxDepth = 8;
const maxWordsLength = 16 << 10;
/** These repeat what the model wrote, which must not be taken for the server's own words. */
const quotingFields = ['input', 'failed_generation', 'flagged_input'];

const anyOf = (...patterns: RegExp[]): RegExp => new RegExp(patterns.map(({ source }) => source).join('|'), 'i');

/** The first that matches counts. */
const wordings = [
  [
    // The server could not parse what the model generated.
    'garbled',
    anyOf(
      /failed to parse (input at pos|tool call)|model produced (output that does not match|invalid content)/,
      /error parsing tool call|tool_use_failed|output_parse_failed/,
      /while expecting start token|unexpected tokens remaining in message header|no channel value found in header/,
    ),
  ],
  ['outputFiltered', /output blocked by content filtering|the response was blocked/i],
  ['promptFiltered', /content_filter\b|content.?policy.?violation|violating our usage policy|input was flagged/i],
  // llama.cpp's cache is shared by all requests, so this may be the doing of the others.
  ['crowded', /context size has been exceeded/i],
  [
    'overflow',
    anyOf(
      /context[ _-]?(length|window|size|limit)(?!_fallbacks)|maximum (model|allowed|prompt|input) length/,
      /(prompt|input) (is )?too long|too many (input )?tokens|exceeds the maximum number of tokens/,
      /`inputs` (tokens \+|must have less than)|input tokens exceed|exceeded model token limit/,
      /reduce the length of the messages|context shift is disabled/,
    ),
  ],
] as const;

/** Only those that count the prompt. In vLLM's "at least N input tokens", N is merely one more than would fit. */
const counts = [
  /length is (?<window>\d+) tokens.*?\((?<prompt>\d+) in the messages, \d+ in the completion/s,
  /length is (?<window>\d+) tokens and your request has (?<prompt>\d+) input tokens/,
  /length (?:is|of) (?<window>\d+) tokens.*?(?<prompt>\d+) tokens from the input messages/s,
  /length is (?<window>\d+) tokens.*?requested (?:about )?(?<total>\d+) tokens.*?(?<output>\d+) in the (?:output|completion)/s,
  /must be <= (?<window>\d+)\. Given: (?<prompt>\d+) `inputs`/,
  /context limit: (?<prompt>\d+) \+ \d+ > (?<window>\d+)/,
];

export interface Refusal {
  /** `rejected` is about the request's content, and `denied` about the key, the model or the address. */
  readonly kind: (typeof wordings)[number][0] | 'busy' | 'crashed' | 'rejected' | 'denied';
  readonly words: string;
}

function wordsOf(value: unknown, depth = 0): string[] {
  if (typeof value === 'string') return [value];
  if (typeof value !== 'object' || value === null || depth > maxDepth) return [];
  return Object.entries(value).flatMap(([name, item]) =>
    quotingFields.includes(name) ? [] : wordsOf(item, depth + 1),
  );
}

/** An error may come with status 200: alone, in a list, or in place of a choice. */
function errorIn(body: unknown): unknown {
  const top: unknown = Array.isArray(body) ? body[0] : body;
  if (!isObject(top)) return undefined;
  const choice: unknown = Array.isArray(top.choices) ? top.choices[0] : undefined;
  if (isObject(choice)) return choice.error ?? undefined;
  return top.error ?? (top.object === 'error' ? top : undefined);
}

function kindOf(status: number, words: string): Refusal['kind'] {
  // A rate limit speaks of too many tokens too, and a gateway with no server behind it lists its settings.
  if ([408, 429, 503, 504].includes(status)) return 'busy';
  const said = wordings.find(([, pattern]) => pattern.test(words))?.[0];
  if ([401, 402, 404].includes(status)) return 'denied';
  if (said) return said;
  if (status >= 500) return status === 500 ? 'crashed' : 'busy';
  return [400, 413, 422].includes(status) ? 'rejected' : 'denied';
}

/** Gives nothing if the reply claims to be a success. */
export function refusalOf({ status, body, text }: Reply): Refusal | undefined {
  const error = status === 200 ? errorIn(body) : (body ?? text);
  if (error === undefined) return undefined;
  const words = wordsOf(error).join('\n').slice(0, maxWordsLength);
  const code = isObject(error) && typeof error.code === 'number' ? error.code : 0;
  const statusInBody = code >= 400 && code < 600 ? code : 500;
  return { kind: kindOf(status === 200 ? statusInBody : status, words), words };
}

/** The size of the context and of the prompt in tokens, where a refusal gives both. */
export function sizesIn({ words }: Refusal): { window: number; prompt: number } | undefined {
  const found = counts.map((pattern) => pattern.exec(words)?.groups).find(Boolean);
  if (!found) return undefined;
  return { window: Number(found.window), prompt: Number(found.prompt ?? Number(found.total) - Number(found.output)) };
}

export const mentions = (words: string, name: string): boolean =>
  words.toLowerCase().split(/\W+/).includes(name.toLowerCase());
