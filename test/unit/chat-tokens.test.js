/** What a turn of the `chat` policy keeps for a trainer, from each kind of server. */
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { placeEntries } from '../../dist/activities/rl/chat-llama.js';
import { sample } from '../../dist/activities/rl/chat-sample.js';
import { chatEpisode } from '../support/chat-episode.js';
import { bashCall, completion } from '../support/chat-server.js';
import { fc } from '../support/property.js';

const turnOf = async (t, move, settings) => (await chatEpisode(t, () => move, settings)).takeTurn();
const tokensOf = ({ action }) => [action.promptTokenIds, action.completionTokenIds, action.logprobs];
const logprobsOf = (...values) => ({ content: values.map((logprob) => ({ logprob })) });

test("one request gives vLLM's tokens, with the tools, the sampling parameters and the policy's version", async (t) => {
  const settings = { parameters: { temperature: 0.7, return_meta_info: null }, weightsVersion: '3' };
  const { takeTurn, requests } = await chatEpisode(t, () => 'ls', settings);
  const { action, warning } = await takeTurn();
  assert.deepEqual([requests.length, 'return_meta_info' in requests[0], warning], [1, false, undefined]);
  assert.deepEqual(
    [action.tools, action.sampling, action.weightsVersion, action.finishReason, action.entropy],
    [requests[0].tools, { temperature: 0.7 }, '3', 'stop', undefined],
  );
});

test("SGLang's tokens are read, and its version of the weights unless that is the default", async (t) => {
  const choice = { prompt_token_ids: [1], response_token_ids: [2], logprobs: logprobsOf(-1) };
  for (const [named, expected] of [
    ['step-9', 'step-9'],
    ['default', '3'],
  ]) {
    const turn = await turnOf(t, completion({}, choice, { metadata: { weight_version: named } }), {
      weightsVersion: '3',
    });
    assert.deepEqual([...tokensOf(turn), turn.action.weightsVersion], [[1], [2], [-1], expected]);
  }
});

test('a server that gives too little is named at the first turn, or fails a policy that requires tokens', async (t) => {
  const move = completion({ tool_calls: [bashCall('ls')] }, { token_ids: [1, 2, 3], logprobs: logprobsOf(-1) });
  const { takeTurn, logged } = await chatEpisode(t, () => move);
  const first = await takeTurn();
  assert.deepEqual(tokensOf(first), [undefined, [1, 2, 3], undefined]);
  assert.match(first.warning, /gave no token ids for the prompt, and no logprobs/);
  assert.deepEqual([(await takeTurn()).warning, logged], [undefined, [first.warning]]);
  await assert.rejects(turnOf(t, move, { requireTokens: true }), { type: 'PolicyFailed', message: /no logprobs/ });
});

test('entropy is the mean over the tokens, and is there only if alternatives were asked for', async (t) => {
  const token = (...chances) => ({
    logprob: -1,
    top_logprobs: chances.map((chance) => ({ logprob: Math.log(chance) })),
  });
  const move = completion({}, { logprobs: { content: [token(1), token(0.25, 0.25, 0.25)] } });
  const { action } = await turnOf(t, move, { parameters: { top_logprobs: 3 } });
  assert.ok(Math.abs(action.entropy - Math.log(4) / 2) < 1e-9);
  assert.equal((await turnOf(t, move)).action.entropy, undefined);
});

test('a reply that is cut off keeps its text, its half of a call and its tokens', async (t) => {
  const turn = await turnOf(t, { rawArguments: '{"comm', finish: 'length' });
  const { message, calls, unrunCalls, finishReason } = turn.action;
  assert.deepEqual([message, calls, unrunCalls[0].arguments, finishReason], ['Trying.', [], '{"comm', 'length']);
  assert.equal(Buffer.from(tokensOf(turn)[1]).toString(), 'Trying.{"comm');
});

test('a refused parameter is remembered only if the request then succeeds', async (t) => {
  let isRefusingAll = true;
  const { takeTurn, requests } = await chatEpisode(t, ({ body }) =>
    isRefusingAll || body.return_meta_info
      ? { status: 400, body: isRefusingAll ? 'logprobs' : 'return_meta_info' }
      : 'ls',
  );
  await assert.rejects(takeTurn(), { type: 'PolicyFailed' });
  isRefusingAll = false;
  requests.length = 0;
  await takeTurn();
  await takeTurn();
  assert.deepEqual(
    requests.map((body) => [body.logprobs, body.return_meta_info]),
    [
      [true, true],
      [true, undefined],
      [true, undefined],
    ],
  );
});

const entry = (id, bytes) => ({ id, bytes, logprob: -id, top_logprobs: [{ id, logprob: -id }] });

/** Its chat route says token 5, skips one, and says 7. `replays` are what /completion samples, in turn. */
async function askLlama(name, replays, routes = {}) {
  const seeds = [];
  const ok = (body) => ({ status: 200, body });
  const entriesOf = (last) => [entry(5, [97]), entry(last, [195, 167])];
  const server = {
    name,
    send({ seed }) {
      seeds.push(seed);
      const usage = { prompt_tokens: 2, completion_tokens: 3 };
      return ok({ choices: [{ logprobs: { content: entriesOf(7) } }], usage, timings: { predicted_n: 3 } });
    },
    sendTo(route, { grammar, n_probs: width, seed }) {
      if (routes[route]) return routes[route];
      if (route !== '/completion') return ok({ prompt: 'text', tokens: [1, 2] });
      if (grammar) return ok({ tokens: [5], completion_probabilities: [entry(width > 64 ? 6 : 5, [97])] });
      seeds.push(seed);
      const tokens = replays.shift();
      return ok({ tokens, completion_probabilities: entriesOf(tokens[2]) });
    },
  };
  const { status, body } = await sample(server, { model: 'm', messages: [] });
  const { token_ids: ids, logprobs } = body.choices?.[0] ?? {};
  return { status, seeds, tokens: [body.prompt_token_ids, ids, logprobs?.content.map(({ logprob }) => logprob)] };
}

test("llama.cpp's skipped tokens are taken only from a sample that is the same reply, with the same seed", async () => {
  const other = [5, 6, 8];
  const { tokens, seeds } = await askLlama('settling', [other, [5, 6, 7]]);
  assert.deepEqual(tokens, [
    [1, 2],
    [5, 6, 7],
    [-5, -6, -7],
  ]);
  assert.deepEqual(seeds, [undefined, ...Array(4).fill(Math.trunc(seeds[1]))]);

  const none = [undefined, undefined, undefined];
  assert.deepEqual((await askLlama('straying', [other, other, other])).tokens, none);
  assert.deepEqual((await askLlama('proxied', [], { '/tokenize': { status: 404, text: '' } })).tokens, none);
  assert.deepEqual(
    (await askLlama('images', [], { '/tokenize': { status: 200, body: { tokens: [1] } } })).tokens,
    none,
  );
  assert.equal((await askLlama('busy', [], { '/completion': { status: 503, body: {} } })).status, 503);
});

test('whichever tokens are skipped, no token is given the logprob of another', () => {
  fc.assert(
    fc.property(fc.array(fc.record({ id: fc.nat(3), isSkipped: fc.boolean() })), (sampled) => {
      const shown = sampled.filter(({ isSkipped }) => !isSkipped);
      const placed = placeEntries(
        sampled.map(({ id }) => id),
        shown,
      );
      for (const [at, token] of sampled.entries()) {
        const hasSkippedTwin = sampled.some(({ id, isSkipped }) => isSkipped && id === token.id);
        if (placed[at] || !hasSkippedTwin) assert.equal(placed[at], token);
      }
    }),
    { numRuns: 1000 },
  );
});
