/** What the `chat` policy makes of a server's answers and silences, and what it sends back. */
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { setTimeout as sleep } from 'node:timers/promises';
import { ask } from '../../dist/activities/rl/chat.js';
import { deferred } from '../../dist/domain/async.js';
import { chatEpisode } from '../support/chat-episode.js';
import { bashCall, completion, silence } from '../support/chat-server.js';
import { seed, seededRandom } from '../support/property.js';

/** Gives the turn that a move makes, and the messages that it comes back as. */
async function roundTrip(t, move) {
  const moves = [move];
  const { takeTurn, requests } = await chatEpisode(t, () => moves.shift());
  const turn = await takeTurn();
  await takeTurn();
  const [said, ...results] = requests[1].messages.slice(2);
  return { ...turn, said, results };
}

const calling = (name, given) => bashCall('', { function: { name, arguments: given } });
const nestedLists = (depth) => '['.repeat(depth) + ']'.repeat(depth);

test('content may be a list of parts, null or a refusal', async (t) => {
  const text = (words) => ({ type: 'text', text: words });
  const plain = await roundTrip(t, completion({ content: [text('a'), text('b')], tool_calls: [bashCall('ls')] }));
  assert.deepEqual([plain.action.message, plain.said.content], ['ab', 'ab']);

  const content = [{ type: 'thinking', thinking: [text('Hm.')] }, text('So.')];
  const { action, said } = await roundTrip(t, completion({ content, tool_calls: [bashCall('ls')] }));
  assert.deepEqual([action.message, action.reasoning], ['So.', 'Hm.']);
  assert.deepEqual(said, { role: 'assistant', content, tool_calls: [bashCall('ls')] });

  const refused = await roundTrip(t, completion({ content: null, refusal: 'No.', tool_calls: [] }));
  assert.deepEqual([refused.action.calls, refused.said], [[], { role: 'assistant', content: 'No.' }]);
});

test("reasoning, signatures and other fields of the server's own go back as they came", async (t) => {
  const signature = { extra_content: { google: { thought_signature: 'c2ln' } } };
  const messages = [
    { tool_calls: [bashCall('ls', signature)], ...signature },
    { reasoning: 'Hm.', reasoning_details: [{ type: 'reasoning.encrypted', data: 'c2ln' }] },
    { reasoning_content: 'Hm.', thinking_blocks: [{ type: 'thinking', thinking: 'Hm.', signature: 'c2ln' }] },
    { reasoning_content: '' },
    { tool_calls: [bashCall('ls', { id: `call_1__thought__${'c2ln/+'.repeat(400)}` })] },
    { tool_calls: [bashCall('ls', { id: 'functions.bash:0' })] },
  ];
  for (const fields of messages) {
    const message = { role: 'assistant', content: '', tool_calls: [bashCall('ls')], ...fields };
    const { said } = await roundTrip(t, completion({ ...message, refusal: null, annotations: [], audio: null }));
    assert.deepEqual(said, message);
  }
});

test('a step that was stored without those fields goes back as it always did', async (t) => {
  const { takeTurn, turns, requests } = await chatEpisode(t, () => undefined);
  const calls = [{ id: 'call_1', name: 'bash', arguments: '{"command":"ls"}', command: 'ls' }];
  turns.push({ reasoning: 'Hm.', calls, observations: [{ output: 'f', exitCode: 0 }] });
  await takeTurn();
  assert.deepEqual(requests[0].messages.slice(2), [
    { role: 'assistant', content: '', reasoning_content: 'Hm.', tool_calls: [bashCall('ls')] },
    { role: 'tool', tool_call_id: 'call_1', content: 'f' },
  ]);
});

test('each call gets an id of its own', async (t) => {
  const calls = ['a', 'a', '', null, undefined, 0, {}].map((id) => bashCall('ls', { id }));
  const { said, results } = await roundTrip(t, completion({ tool_calls: calls }));
  const ids = said.tool_calls.map(({ id }) => id);
  assert.deepEqual([ids[0], new Set(ids).size, ids.includes('')], ['a', calls.length, false]);
  assert.deepEqual(
    results.map((result) => result.tool_call_id),
    ids,
  );
});

test('a call runs or is answered with its fault, and goes back in a form that every server parses', async (t) => {
  const rows = [
    ['bash', { command: 'ls' }, 'ls', '{"command":"ls"}'],
    ['bash', '{ "command" : "ls" }', 'ls', '{ "command" : "ls" }'],
    ['bash', '{"command":"echo \\ud83d"}', 'echo \ufffd', '{"command":"echo \ufffd"}'],
    ['bash', '{"command":"ls","n":1e999}', 'ls', '{"command":"ls"}'],
    ['bash', `{"command":"ls","n":${nestedLists(100_000)}}`, 'ls', '{"command":"ls"}'],
    ['bash', '{"command":"\\u0000"}', /no NUL/, '{"command":"\\u0000"}'],
    ['bash', ['ls'], /JSON object/, '{"unparsed":"[\\"ls\\"]"}'],
    ['bash', '{"command": ', /JSON object/, '{"unparsed":"{\\"command\\": "}'],
    ['bash', null, /JSON object/, '{}'],
    ['bash<|channel|>', '{}', /no such tool/, '{}'],
    [null, '{}', /no such tool/, '{}'],
  ];
  for (const [name, given, expected, sentBack] of rows) {
    const { action, said } = await roundTrip(t, completion({ tool_calls: [calling(name, given)] }));
    const [{ command, fault }] = action.calls;
    if (typeof expected === 'string') assert.equal(command, expected);
    else assert.match(fault, expected);
    assert.equal(said.tool_calls[0].function.arguments, sentBack);
    assert.match(said.tool_calls[0].function.name, /^\w+$/);
  }
});

test("tokens and logprobs are read in each server's form, and odd ones never stop an episode", async (t) => {
  const read = async (choice) => {
    const body = `\ufeff{"choices":[{"message":{"content":"NaN \\" -Infinity"},${choice}}],"usage":{"prompt_tokens":null}}`;
    const { action } = await roundTrip(t, { status: 200, body });
    assert.equal(action.message, 'NaN " -Infinity');
    return [action.completionTokenIds, action.logprobs];
  };
  const logprobs = (value) => `"token_ids":[7,8],"logprobs":{"content":[{"logprob":-0.5},{"logprob":${value}}]}`;
  assert.deepEqual(await read(logprobs('-Infinity')), [
    [7, 8],
    [-0.5, -9999],
  ]);
  for (const odd of ['NaN', 'null', 'Infinity']) assert.deepEqual(await read(logprobs(odd)), [[7, 8], undefined]);
  assert.deepEqual(await read('"logprobs":{"content":null},"response_token_ids":[7]'), [[7], undefined]);
  assert.deepEqual(await read('"logprobs":null,"meta_info":{"output_token_logprobs":[[-1,7,null]]}'), [[7], [-1]]);
});

test('a reply that is cut off, filtered or huge ends the episode with a grade, and none of it runs', async (t) => {
  const calls = { tool_calls: [bashCall('rm -r /tmp/half')] };
  const moves = [
    ...['length', 'model_length', 'content_filter'].map((reason) => completion(calls, { finish_reason: reason })),
    { status: 200, body: { choices: [{ finish_reason: 'content_filter' }] } },
    completion({ ...calls, content: 'x'.repeat(17 << 20) }),
    completion({ ...calls, content: 'x'.repeat(65 << 20) }),
  ];
  for (const move of moves) {
    const { ending, action = { calls: [] } } = await (await chatEpisode(t, () => move)).takeTurn();
    assert.deepEqual([ending, action.calls], ['truncated', []]);
    assert.ok(JSON.stringify(action).length < 1 << 20);
  }
  const noRoom = completion({ content: '' }, { finish_reason: 'length' }, { usage: { completion_tokens: 0 } });
  await assert.rejects((await chatEpisode(t, () => noRoom)).takeTurn(), { type: 'PolicyFailed' });
});

test('any message at all makes a step that can be stored and sent back', async (t) => {
  const random = seededRandom();
  const pick = (choices) => choices[Math.floor(random() * choices.length)];
  const leaves = [
    'null',
    '0',
    'true',
    '-Infinity',
    '""',
    '"bash"',
    '"\\ud800"',
    '"\\u0000"',
    '"{}"',
    nestedLists(9000),
  ];
  const names = 'id type function name arguments command text thinking __proto__ \\udc00'.split(' ');
  const some = (make) => Array.from({ length: pick([0, 1, 2, 4]) }, make).join();
  const value = (depth) => {
    if (depth === 0 || random() < 0.2) return pick(leaves);
    return random() < 0.3
      ? `[${some(() => value(depth - 1))}]`
      : `{${some(() => `"${pick(names)}":${value(depth - 1)}`)}}`;
  };
  const fields = ['content', 'tool_calls', 'reasoning', 'refusal', 'extra_content'];
  for (let round = 0; round < 200; round++) {
    const message = `{${fields.map((name) => `"${name}":${value(4)}`).join()}}`;
    const { said, results } = await roundTrip(t, { status: 200, body: `{"choices":[{"message":${message}}]}` });
    const where = `round ${round} of seed ${seed}`;
    assert.doesNotMatch(JSON.stringify([said, results]), /\\ud[89a-f]/, where);
    assert.equal(results.length, said.tool_calls?.length ?? 0, where);
    for (const call of said.tool_calls ?? []) assert.match(call.function.arguments, /^\{.*\}$/s, where);
  }
});

const isProbe = ({ body }) => body.max_tokens === 1;

test("a server that hangs gives no reward, however little of the agent's time is left", async (t) => {
  for (const probed of [silence, { status: 503 }]) {
    const { takeTurn } = await chatEpisode(t, (asked) => (isProbe(asked) ? probed : silence), { patienceSeconds: 0.2 });
    await assert.rejects(takeTurn({ budgetMs: 20 }), { type: 'PolicyFailed', message: /hangs/ });
  }
});

test("a model that answers after the agent's time is a timeout, and its command does not run", async (t) => {
  const probed = deferred();
  const sharing = (asked) => (isProbe(asked) ? probed.resolve() : probed.promise.then(() => sleep(1200, 'ls')));
  const oneAtATime = (asked) => (isProbe(asked) ? silence : sleep(200, 'ls'));
  for (const [script, patienceSeconds] of [
    [sharing, 1],
    [oneAtATime, 900],
  ]) {
    const { takeTurn } = await chatEpisode(t, script, { patienceSeconds });
    assert.deepEqual(await takeTurn({ budgetMs: 20 }), { thinkingMs: 20, ending: 'agent_timeout', action: undefined });
  }
});

test('on a server that works, a lost request is sent again, and a reply that twice has no end is a timeout', async (t) => {
  for (const [second, expected] of [
    [{ status: 401 }, 'PolicyFailed'],
    [silence, 'agent_timeout'],
  ]) {
    const moves = [silence, second];
    const { takeTurn } = await chatEpisode(t, (asked) => (isProbe(asked) ? 'l' : moves.shift()), { timeoutSeconds: 1 });
    const { ending, type } = await takeTurn({ budgetMs: 20 }).catch((error) => error);
    assert.deepEqual([ending ?? type, moves], [expected, []]);
  }
});

test('a stall that ends is not charged as thinking', async () => {
  const thinkingMsOf = async (tokens) => {
    const usage = tokens && { completion_tokens: tokens };
    const reply = { ...completion({ content: 'Hi.' }, {}, { usage }), text: 'ten chars.', tookMs: 600_000 };
    const server = { name: 'stalling', send: async () => reply };
    return (await ask({ server, policy: { parameters: {} }, instruction: 'Act.', turns: [] })).thinkingMs;
  };
  assert.deepEqual(await Promise.all([5, 20_000, undefined].map(thinkingMsOf)), [65_000, 600_000, 70_000]);
});

test('a cancellation ends the wait, and is no timeout', async (t) => {
  const cancel = new AbortController();
  const { takeTurn } = await chatEpisode(t, (asked) => {
    if (isProbe(asked)) cancel.abort(new Error('Cancelled'));
    return silence;
  });
  await assert.rejects(takeTurn({ budgetMs: 20, signal: cancel.signal }), /Cancelled/);
});
