/** The routes that the proxy passes on to a sandbox's envd, with schemas made from its protobuf descriptors. */
import { ScalarType } from '@bufbuild/protobuf';
import { Filesystem } from '../../../dist/host/server/envd/gen/filesystem_pb.js';
import { Process } from '../../../dist/host/server/envd/gen/process_pb.js';
import { objectOf } from './places.js';

const text = { type: 'string' };
const scalars = { [ScalarType.STRING]: text, [ScalarType.BYTES]: text, [ScalarType.BOOL]: { type: 'boolean' } };

function schemaOfField(field) {
  const one = field.message
    ? schemaOfMessage(field.message)
    : field.enum
      ? { enum: field.enum.values.map(({ name }) => name).reverse() }
      : (scalars[field.scalar] ?? { type: 'integer', minimum: 0, maximum: 2 ** 32 - 1 });
  if (field.fieldKind === 'list') return { type: 'array', items: one };
  return field.fieldKind === 'map' ? { type: 'object', additionalProperties: one } : one;
}

/** Protobuf requires nothing, but envd needs these. */
const needed = new Set('process cmd input signal path source destination watcherId'.split(' '));

/** A message has at most one `oneof`, and then no other field. */
function schemaOfMessage({ fields, oneofs }) {
  const entries = fields.map((field) => [field.jsonName, schemaOfField(field)]);
  if (oneofs.length > 0) return { anyOf: entries.map(([name, schema]) => objectOf({ [name]: schema }, [name])) };
  return objectOf(
    Object.fromEntries(entries),
    entries.flatMap(([name]) => (needed.has(name) ? name : [])),
  );
}

/** So deep that `../` stays in /tmp. */
const folder = '/tmp/a/b/c/d';

async function usualFor(name, things, place) {
  const { sandboxID, envdAccessToken } = await things.sandbox();
  const headers = { 'e2b-sandbox-id': sandboxID, 'x-access-token': envdAccessToken };
  const rpc = (method, body) => things.local.request('POST', `/filesystem.Filesystem/${method}`, body, headers);
  const usual = {
    ...Object.fromEntries(Object.entries(headers).map(([header, value]) => [`headers.${header}`, value])),
    cmd: '/bin/true',
    stdin: 'eA==',
    'input.pty': 'eA==',
    path: folder,
    authorization: 'Basic ',
    source: `${folder}/from`,
    destination: `${folder}/to`,
  };
  if (name === 'GET /files') return { ...usual, 'query.path': '/etc/passwd' };
  if (name === 'POST /files') return { ...usual, 'query.path': `${folder}/file`, body: Buffer.from('x') };
  if (name.includes('Filesystem')) {
    await rpc('MakeDir', { path: usual.source });
    if (name.endsWith('MakeDir')) usual.path = usual.destination;
    if (/Move|MakeDir/.test(name)) await rpc('Remove', { path: usual.destination });
    if (/Events|RemoveWatcher/.test(name)) usual.watcherId = await things.watcher(headers, folder);
  }
  if (!/Process\/(?!Start|List)/.test(name)) return usual;
  // Input of the wrong kind for a process is an internal error, as it is in E2B.
  return { ...usual, pid: await things.process(place.includes('pty') ? 'terminal' : 'pipe') };
}

/** A guest has room for only so many. */
function removeWatcher(call, watcher, usual) {
  const headers = Object.fromEntries(
    ['e2b-sandbox-id', 'x-access-token'].map((name) => [name, usual[`headers.${name}`]]),
  );
  return call('POST', '/filesystem.Filesystem/RemoveWatcher', watcher, headers);
}

function routeOf(method, path, { query = {}, headers = [], body, isStream = false }) {
  const name = `${method} ${path}`;
  const allHeaders = ['e2b-sandbox-id', 'x-access-token', 'content-type', 'origin', ...headers];
  const parts = {
    path: objectOf({}),
    query: objectOf(query),
    headers: objectOf(Object.fromEntries(allHeaders.map((header) => [header, text]))),
    ...(body && { body }),
  };
  return {
    name,
    method,
    path,
    isStream,
    isDocumented: true,
    isEnvd: true,
    schema: objectOf(parts, Object.keys(parts)),
    /** Or `/` would leave the next request no guest to speak of. */
    keepsToFolder: /(Move|Remove)$/.test(path),
    sequel: path.endsWith('CreateWatcher') ? removeWatcher : undefined,
    usual: (things, place) => usualFor(name, things, place),
  };
}

const fileQuery = { path: text, username: text, signature: text, signature_expiration: { type: 'integer' } };

export const envdRoutes = [
  routeOf('GET', '/health', { headers: ['e2b-sandbox-port'] }),
  routeOf('GET', '/envs', {}),
  routeOf('GET', '/files', { query: fileQuery }),
  routeOf('POST', '/files', { query: fileQuery, headers: ['content-encoding', 'x-metadata-a'], body: {} }),
  ...[Process, Filesystem].flatMap(({ typeName, methods }) =>
    methods.map(({ name, input, methodKind }) =>
      routeOf('POST', `/${typeName}/${name}`, {
        headers: ['authorization', 'connect-timeout-ms', 'keepalive-ping-interval'],
        body: schemaOfMessage(input),
        isStream: methodKind !== 'unary',
      }),
    ),
  ),
];
