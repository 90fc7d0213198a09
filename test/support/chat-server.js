import { once } from 'node:events';
import { createServer } from 'node:http';
import { json } from 'node:stream/consumers';

/** One token for each byte, so that a conversation's tokens grow as a real one's do. */
const tokensOf = (text) => [...Buffer.from(text)];
const render = ({ content, tool_calls: calls = [] }) => content + calls.map((call) => call.function.arguments).join('');

/**
 * Answers as vLLM does. `script` is given the conversation, and returns a command, nothing for a last message, or
 * `{ status, body, headers }`, `{ rawArguments }` or `{ finish }` for something less usual. `body` may be an object.
 */
export async function startChatServer(script, address = '127.0.0.1') {
  const requests = [];
  const server = createServer(async (request, response) => {
    const body = await json(request).catch(() => undefined);
    if (!body) return response.destroy();
    requests.push({ ...body, authorization: request.headers.authorization });
    const outputs = body.messages.filter(({ role }) => role === 'tool').map(({ content }) => content);
    const move = await script({ instruction: body.messages[1]?.content, outputs, body });
    if (move?.status) {
      const { status, headers, body: answer = {} } = move;
      return response.writeHead(status, headers).end(typeof answer === 'string' ? answer : JSON.stringify(answer));
    }
    const text = typeof move === 'string' ? JSON.stringify({ command: move }) : move?.rawArguments;
    const calls = text && [
      { id: `call-${outputs.length}`, type: 'function', function: { name: 'bash', arguments: text } },
    ];
    const message = { role: 'assistant', content: text ? 'Trying.' : 'Done.', tool_calls: calls };
    const said = tokensOf(render(message));
    const choice = {
      message,
      finish_reason: move?.finish ?? 'stop',
      token_ids: said,
      logprobs: { content: said.map((id) => ({ logprob: -id / 256 })) },
    };
    response.end(JSON.stringify({ choices: [choice], prompt_token_ids: tokensOf(body.messages.map(render).join('')) }));
  });
  await once(server.listen(0, address), 'listening');
  const policy = { type: 'chat', baseUrl: `http://${address}:${server.address().port}/v1`, model: 'scripted' };
  return { policy, requests, stop: () => server.close().closeAllConnections() };
}

export const silence = new Promise(() => {});

/** A move that gives this message as it is. `choice` and `rest` are added to the choice and to the body. */
export const completion = (message, choice, rest) => ({
  status: 200,
  body: { choices: [{ message: { role: 'assistant', ...message }, finish_reason: 'stop', ...choice }], ...rest },
});

export const bashCall = (command, fields) => ({
  id: 'call_1',
  type: 'function',
  function: { name: 'bash', arguments: JSON.stringify({ command }) },
  ...fields,
});
