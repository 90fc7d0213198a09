/** The gateway without a guest: the real relay on this loopback, what it lets through, and how it asks a server. */
import assert from 'node:assert/strict';
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { connect } from 'node:net';
import { Duplex } from 'node:stream';
import { text } from 'node:stream/consumers';
import { test } from 'node:test';
import { ChatServer } from '../../dist/activities/rl/chat-server.js';
import { askForAgent } from '../../dist/activities/rl/gateway/asking.js';
import { conversationAfter, shortened } from '../../dist/activities/rl/gateway/conversation.js';
import { route } from '../../dist/activities/rl/gateway/routes.js';
import { rlLimits } from '../../dist/domain/rl/limits.js';
import { policySchema } from '../../dist/domain/rl/policy.js';
import { relayAddress, RelayConnection } from '../../dist/host/rl/relay.js';
import { nativeBuildDirectory } from '../../dist/native/addon.js';
import { completion, startChatServer } from '../support/chat-server.js';
import { requireIsolation } from '../support/isolate.js';
import { fc } from '../support/property.js';
import { until } from '../support/wait.js';

const dial = async (port) => {
  const socket = connect({ host: relayAddress.host, port, allowHalfOpen: port === relayAddress.callersPort });
  await once(socket, 'connect');
  return socket.on('error', () => {});
};
const post = (body) => Buffer.concat([Buffer.from(`POST /x HTTP/1.1\r\ncontent-length: ${body.length}\r\n\r\n`), body]);

async function startRelay(t) {
  requireIsolation();
  const relay = spawn(`${nativeBuildDirectory}/relay`, ['0'], { stdio: 'inherit' });
  t.after(() => relay.kill() && once(relay, 'exit'));
  (await until('it listens', () => dial(relayAddress.hostPort))).destroy();
}

test('the relay shows a call whole to each host that comes, and counts only whole answers', async (t) => {
  await startRelay(t);
  const idle = await dial(relayAddress.callersPort);
  t.after(() => idle.destroy());
  let steps = 0;
  const calls = fc.record({
    bytes: fc.oneof(fc.nat(50), fc.nat(300_000)),
    cut: fc.nat(),
    lostHosts: fc.nat(2),
    closesHalf: fc.boolean(),
    isStep: fc.boolean(),
  });
  await fc.assert(
    fc.asyncProperty(calls, async ({ bytes, cut, lostHosts, closesHalf, isStep }) => {
      const body = Buffer.alloc(bytes, `${cut} `);
      const request = post(body);
      const caller = await dial(relayAddress.callersPort);
      caller.write(request.subarray(0, cut % request.length));
      for (let lost = 0; lost < lostHosts; lost++) {
        const host = await dial(relayAddress.hostPort);
        host.resume().end(Buffer.of(1, 0, 0, 0, 9, 0, 0, 0, 65).subarray(0, 1 + (cut % 9)));
        await once(host, 'close');
      }
      const connection = new RelayConnection(await dial(relayAddress.hostPort));
      caller[closesHalf ? 'end' : 'write'](request.subarray(cut % request.length));
      const exchange = await connection.exchange;
      assert.deepEqual([exchange.steps, await exchange.request], [steps, { method: 'POST', url: '/x', body }]);
      exchange.answer(Buffer.from(`answer ${body}`), isStep);
      steps += Number(isStep);
      assert.deepEqual([await text(caller), (await connection.exchange).steps], [`answer ${body}`, steps]);
      caller.destroy();
    }),
    { numRuns: 60 },
  );
});

test('a request that is cut short, is not HTTP or is too large is refused, and the next is served', async (t) => {
  await startRelay(t);
  const connection = new RelayConnection(await dial(relayAddress.hostPort));
  for (const [sent, fault] of [
    [post(Buffer.alloc(9)).subarray(0, -1), 'malformed'],
    ['\x16\x03\x01 hello', 'malformed'],
    ['CONNECT a:1 HTTP/1.1\r\n\r\n', 'malformed'],
    [post(Buffer.alloc(rlLimits.actionBytes)), 'too large'],
  ]) {
    (await dial(relayAddress.callersPort)).resume().end(sent);
    const exchange = await connection.exchange;
    assert.deepEqual(await exchange.request, { fault });
    exchange.answer(route({ fault }, 'model'), false);
  }
});

test('whatever poses as the relay, the connection ends or names the fault', async () => {
  const frame = fc
    .tuple(fc.nat(4), fc.oneof(fc.nat(8), fc.nat()))
    .map((numbers) => Buffer.from(Uint32Array.from(numbers).buffer));
  await fc.assert(
    fc.asyncProperty(fc.array(fc.oneof(frame, fc.uint8Array())), async (pieces) => {
      const stream = new Duplex({ read() {}, write: (_data, _encoding, done) => done() });
      const connection = new RelayConnection(stream);
      stream.push(Buffer.concat(pieces));
      stream.push(null);
      await until('it has ended', () => stream.destroyed);
      await new Promise(setImmediate);
      assert.equal(await connection.exchange.catch((error) => assert.match(error.message, /relay/)), undefined);
    }),
    { numRuns: 20 },
  );
});

const routed = (url, body) => route({ method: 'POST', url, body: Buffer.from(JSON.stringify(body)) }, 'model');
const user = (content) => ({ role: 'user', content });

test("a guest cannot choose the model, fix its seed, or make the model's server fetch anything", () => {
  const extras = { model: 'other', seed: 1, logprobs: false, chat_template: '{{ x }}', web_search_options: {} };
  const { chat } = routed('/v1/chat/completions', { ...extras, messages: [user('a')], temperature: 0.5 });
  assert.deepEqual(JSON.parse(JSON.stringify(chat)), { messages: [user('a')], temperature: 0.5 });
  const url = 'http://inside.invalid/';
  for (const [path, body, cause] of [
    ['/v1/chat/completions', { messages: [user([{ type: 'image_url', image_url: { url } }])] }, /data:/],
    ['/v1/chat/completions', { messages: [user([{ type: 'video_url', video_url: { url } }])] }, /data:/],
    ['/v1/chat/completions', { messages: [user('a')], tools: [{ type: 'web_search' }] }, /tools/],
    ['/v1/chat/completions', { messages: [user('a')], n: 2 }, /branch the episode/],
    [
      '/v1/chat/completions',
      { messages: [user('a')], x: Array(rlLimits.valuesPerCall).fill(0) },
      /at most 200000 JSON/,
    ],
    ['/v1/messages', { messages: [user('a')], tools: Array(50_000).fill({}) }, /"tools.0.name: [^;]*$/],
    ['/v1/messages?beta=true', { messages: [user([{ type: 'image', source: { type: 'url', url } }])] }, /source/],
  ]) {
    assert.match(String(routed(path, body)), new RegExp(`^HTTP/1.1 400 .*${cause.source}`, 's'));
  }
  fc.assert(
    fc.property(fc.constantFrom('/v1/chat/completions', '/v1/messages'), fc.jsonValue(), (path, content) => {
      const result = routed(path, { messages: [user(content)], tools: content });
      assert.ok(Buffer.isBuffer(result) ? String(result).startsWith('HTTP/1.1 400 ') : result.chat.messages);
    }),
  );
});

test('each call is rebuilt from the steps, however the agent edits its history', () => {
  const edits = fc.array(
    fc.record({ dropped: fc.nat(3), added: fc.array(fc.string(), { minLength: 1 }), reply: fc.string() }),
  );
  fc.assert(
    fc.property(edits, (all) => {
      const turns = [];
      let history = [];
      for (const { dropped, added, reply } of all) {
        const messages = [...history.slice(0, Math.max(0, history.length - dropped)), ...added.map(user)];
        const conversation = shortened(messages, conversationAfter(turns));
        assert.ok(conversation.added.length <= added.length);
        turns.push({ conversation, message: reply, calls: [] });
        history = [...messages, { role: 'assistant', content: reply }];
        assert.deepEqual(JSON.parse(JSON.stringify(conversationAfter(turns))), history);
      }
    }),
  );
});

async function asked(t, script, chat = {}, given = {}) {
  const server = await startChatServer(({ body }) => script(body));
  t.after(server.stop);
  const policy = policySchema.parse({ ...server.policy, type: 'agent', command: 'x', patienceSeconds: 0.1, ...given });
  const { signal } = new AbortController();
  const request = { chat: { messages: [user('first'), user('second')], ...chat }, hash: 'h' };
  return askForAgent({ server: new ChatServer(policy, undefined, 60_000, signal), policy, request, index: 0, signal });
}

test("the policy's parameters beat the agent's, and a limit that cannot fit is lowered", async (t) => {
  const echo = ({ temperature, max_tokens: old, max_completion_tokens: limit }) =>
    completion({ content: `${temperature} ${old} ${limit}` });
  const parameters = { temperature: 1, max_tokens: 9 };
  const { action } = await asked(t, echo, { temperature: 0, max_completion_tokens: 500 }, { parameters });
  assert.equal(action.message, '1 9 undefined');

  const error = 'maximum context length is 100 tokens and your request has 60 input tokens';
  const small = (body) => (body.max_tokens > 40 ? { status: 400, body: { error } } : echo(body));
  assert.equal((await asked(t, small, { max_tokens: 32_000 })).action.message, 'undefined 39 undefined');
});

test("a request that crashes a working server is the agent's doing", async (t) => {
  const fails = { status: 500, body: { error: 'template' } };
  const { complaint } = await asked(t, ({ messages }) => (messages.at(-1).content === 'second' ? fails : undefined));
  assert.equal(complaint.status, 500);
  await assert.rejects(
    asked(t, () => fails),
    { type: 'PolicyFailed', message: /answered 500.*for 0.1 s/ },
  );
});

test("a server that takes no conversation with tools fails the attempt, and a garbled sample is the model's", async (t) => {
  const messages = [user('first'), user('second'), { role: 'tool', tool_call_id: 'a', content: 'odd' }];
  const refusing = (isRefused, error) => (body) =>
    body.messages.some(isRefused) ? { status: 400, body: { error } } : undefined;
  await assert.rejects(
    asked(
      t,
      refusing(({ role }) => role === 'tool', 'unknown role'),
      { messages },
    ),
    { type: 'PolicyFailed' },
  );
  const { complaint } = await asked(
    t,
    refusing(({ content }) => content === 'odd', 'bad text'),
    { messages },
  );
  assert.deepEqual([complaint.status, complaint.isModels], [400, undefined]);
  assert.equal((await asked(t, refusing(Boolean, 'Failed to parse tool call'))).complaint.isModels, true);
});

test("blocks of Anthropic's that have no other form become text, and text counts as one value", () => {
  const content = [
    { type: 'tool_reference', tool_name: 'grep' },
    { type: 'document', source: {} },
  ];
  const { chat } = routed('/v1/messages', {
    messages: [
      user([{ type: 'tool_result', tool_use_id: 'a', content }]),
      user('\\",[{'.repeat(rlLimits.valuesPerCall)),
    ],
    tools: [{ name: 'a', description: null, input_schema: {} }],
  });
  assert.equal(chat.messages[0].content, 'grep\n\n[document omitted]');
});
