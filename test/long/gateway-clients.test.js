/** The gateway's two dialects, as the SDKs of OpenAI and Anthropic take them. It needs no guest. */
import assert from 'node:assert/strict';
import { once } from 'node:events';
import { createServer } from 'node:net';
import { join } from 'node:path';
import { test } from 'node:test';
import { conversationAfter, shortened } from '../../dist/activities/rl/gateway/conversation.js';
import { route } from '../../dist/activities/rl/gateway/routes.js';
import { RequestReader } from '../../dist/host/rl/guest-request.js';
import { repository, runToEnd } from '../support/processes.js';
import { clientsPython } from './gateway-clients.tools.js';

const action = {
  sampleId: 'a1',
  reasoning: 'Hm.',
  message: 'Café\n\ndata: x',
  calls: ['a', 'b'].map((id) => ({ id, name: 'bash', arguments: `{ "command": "echo ${id}é" }` })),
  usage: { promptTokens: 5, completionTokens: 7 },
};

test(
  'each SDK gets the same reply, streamed or not',
  { skip: !clientsPython.find() && clientsPython.missing },
  async (t) => {
    const chats = [];
    const server = createServer(async (socket) => {
      const reader = new RequestReader();
      socket.on('data', (data) => reader.add(data));
      const { chat, answer, refuse } = route(await reader.request, 'model');
      chats.push(chat);
      socket.end(
        chat.messages.length > 1 ? refuse({ status: 400, message: 'full', isOverflow: true }) : answer(action),
      );
    });
    await once(server.listen(0, '127.0.0.1'), 'listening');
    t.after(() => server.close());
    const url = `http://127.0.0.1:${server.address().port}`;
    const variables = {
      OPENAI_BASE_URL: `${url}/v1`,
      ANTHROPIC_BASE_URL: url,
      OPENAI_API_KEY: 'x',
      ANTHROPIC_API_KEY: 'x',
    };
    const { status, stdout, stderr } = await runToEnd(
      [clientsPython.find(), join(repository, 'test/long/gateway_clients.py')],
      variables,
    );
    assert.equal(status, 0, stderr);

    const { refusal, ...replies } = JSON.parse(stdout);
    const calls = ['a', 'b'].map((id) => [id, 'bash', { command: `echo ${id}é` }]);
    assert.deepEqual(Object.values(replies), Array(4).fill(['Hm.', action.message, calls, 7]));
    assert.equal(refusal, 'prompt is too long: full');
    assert.equal(new Set(chats.map(({ tools }) => JSON.stringify(tools[0].function.parameters))).size, 1);
    const before = conversationAfter([{ ...action, conversation: { shared: 0, added: chats[3].messages } }]);
    assert.deepEqual(shortened(chats[4].messages, before), {
      shared: 2,
      added: ['a', 'b'].map((id) => ({ role: 'tool', tool_call_id: id, content: 'ok' })),
    });
  },
);
