import { request as httpRequest } from 'node:http';
import { timeScale } from '../wait.js';
import { toHeader, toJson, toUrlPart } from './values.js';

/** Longer than any deadline of the API's own. */
const hangMs = 90_000 * timeScale;
const statusesByCode = { internal: 500, unknown: 500, data_loss: 500, unavailable: 503 };

function enveloped(message) {
  const head = Buffer.alloc(5);
  head.writeUInt32BE(message.length, 1);
  return Buffer.concat([head, message]);
}

/** A stream of Connect's has the status 200, and any failure in a message of its own. */
function firstOfStream(data) {
  if (data.length < 5 || data.length < 5 + data.readUInt32BE(1)) return undefined;
  const text = data.toString('utf8', 5, 5 + data.readUInt32BE(1));
  const { error } = JSON.parse(text);
  return { status: error ? (statusesByCode[error.code] ?? 400) : 200, text };
}

/** Gives `{ status, text }`. With no answer, the status is 0. `fetch` would mend or refuse many of these requests. */
export function send(local, { method, path, isStream }, { path: inPath = {}, query = {}, headers = {}, body }) {
  const search = Object.entries(query).flatMap(([name, values]) =>
    [values].flat().map((value) => `${name}=${toUrlPart(value)}`),
  );
  const target = path.replace(/\{(\w+)\}/g, (_, name) => toUrlPart(inPath[name]));
  const plain = Buffer.isBuffer(body) ? body : Buffer.from(toJson(body) ?? '');
  const content = isStream ? enveloped(plain) : plain;
  const options = {
    host: '127.0.0.1',
    port: local.port,
    method,
    signal: AbortSignal.timeout(hangMs),
    path: search.length > 0 ? `${target}?${search.join('&')}` : target,
    headers: {
      'x-api-key': local.options.apiKey,
      'content-type': isStream ? 'application/connect+json' : 'application/json',
      'content-length': content.length,
      ...Object.fromEntries(Object.entries(headers).map(([name, value]) => [name, toHeader(value)])),
    },
  };
  return new Promise((resolve) => {
    const fail = (error) => resolve({ status: 0, text: error.name === 'AbortError' ? 'it hung' : error.message });
    const outgoing = httpRequest(options, (response) => {
      let data = Buffer.of();
      response.on('error', fail).on('data', (piece) => {
        data = Buffer.concat([data, piece]);
        const first = isStream && response.statusCode === 200 && firstOfStream(data);
        if (!first) return;
        resolve(first);
        outgoing.destroy();
      });
      response.on('end', () => resolve({ status: response.statusCode, text: data.toString() }));
    });
    outgoing.on('error', fail).end(content);
  });
}
