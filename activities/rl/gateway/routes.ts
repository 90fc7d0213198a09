import { hasType, messageOf } from '../../../domain/errors.js';
import { countValues } from '../../../domain/json.js';
import { sha256 } from '../../../domain/keys.js';
import { rlLimits } from '../../../domain/rl/limits.js';
import type { GuestRequest } from '../../../host/rl/guest-request.js';
import { isObject, parseJson, portable } from '../chat-json.js';
import { anthropic } from './anthropic.js';
import { type AgentAction, type ChatRequest, type Complaint, type Dialect, httpResponse } from './dialect.js';
import { openAi } from './openai.js';

const dialects = new Map([
  ['/v1/chat/completions', openAi],
  ['/v1/messages', anthropic],
]);

/** A guest's call of the model, and how to answer it. */
export interface ModelRequest {
  readonly chat: ChatRequest;
  readonly hash: string;
  answer(action: AgentAction): Buffer;
  refuse(complaint: Complaint): Buffer;
}

const refusal = (dialect: Dialect, complaint: Complaint, method?: string): Buffer =>
  httpResponse(complaint.status, dialect.error(complaint), method);

function readCall(dialect: Dialect, bytes: Buffer, model: string): ModelRequest | Buffer {
  const invalid = (message: string): Buffer => refusal(dialect, { status: 400, message });
  if (countValues(bytes) > rlLimits.valuesPerCall) {
    return invalid(`A call may have at most ${rlLimits.valuesPerCall} JSON values`);
  }
  const body = parseJson(new TextDecoder().decode(bytes));
  if (!isObject(body)) return invalid('The body must be a JSON object');
  try {
    return {
      chat: dialect.read(portable(body)),
      hash: sha256(bytes),
      answer: (action) => httpResponse(200, dialect[body.stream === true ? 'stream' : 'reply'](action, model)),
      refuse: (complaint) => refusal(dialect, complaint),
    };
  } catch (error) {
    if (!hasType(error, 'BadRequest')) throw error;
    return invalid(messageOf(error));
  }
}

/** Gives the response itself for any request that is not a sound call of the model. No header is read. */
export function route(request: GuestRequest, model: string): ModelRequest | Buffer {
  if ('fault' in request) {
    const tooLarge = { status: 413, message: `A request may have at most ${rlLimits.actionBytes} bytes` };
    return refusal(openAi, request.fault === 'too large' ? tooLarge : { status: 400, message: 'This is not HTTP' });
  }
  const { method, url, body } = request;
  const [path = ''] = url.split('?');
  const dialect = dialects.get(path);
  if (dialect && method === 'POST') return readCall(dialect, body, model);
  if (path === '/v1/models' && method === 'GET') {
    return httpResponse(200, {
      object: 'list',
      data: [{ id: model, object: 'model', created: 0, owned_by: 'coppice' }],
    });
  }
  const message = `The gateway serves POST ${[...dialects.keys()].join(' and ')}`;
  return refusal(path.startsWith('/v1/messages') ? anthropic : openAi, { status: 404, message }, method);
}
