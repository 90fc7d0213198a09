import type { IncomingMessage, ServerResponse } from 'node:http';
import { posix } from 'node:path';
import { PassThrough, type Readable } from 'node:stream';
import { pipeline } from 'node:stream/promises';
import { createGunzip } from 'node:zlib';
import { Busboy } from '@fastify/busboy';
import { deferred, ignore } from '../../../domain/async.js';
import { CoppiceError, errnoOf, messageOf } from '../../../domain/errors.js';
import { headerOf, sendJson } from '../../../domain/http/http.js';
import { isGuestError } from '../../guest/agent.js';
import type { LiveSandbox } from '../../sandboxes/live-sandbox.js';
import { failureOf, resolvePath } from './context.js';

const metadataHeader = 'x-metadata-';
const maxMetadataBytes = 4096;
const maxFilesPerRequest = 10_000;

const badRequest = (message: string): CoppiceError => new CoppiceError('BadRequest', message);

function metadataOf(request: IncomingMessage): Record<string, string> {
  const pairs = Object.keys(request.headers)
    .filter((name) => name.startsWith(metadataHeader))
    .map((name) => [name.slice(metadataHeader.length), headerOf(request, name) ?? ''] as const);
  if (pairs.flat().join('').length > maxMetadataBytes) {
    throw badRequest(`A file's metadata may have at most ${maxMetadataBytes} bytes`);
  }
  if (pairs.some(([key]) => key === '')) throw badRequest('A metadata key may not be empty');
  return Object.fromEntries(pairs);
}

/** A stream of its own, so that a failure to write leaves the request alive to be answered. */
function bodyOf(request: IncomingMessage): Readable {
  const encoding = headerOf(request, 'content-encoding') ?? 'identity';
  if (encoding !== 'gzip' && encoding !== 'identity') throw badRequest(`Content-Encoding ${encoding} is not supported`);
  const body = request.pipe(encoding === 'gzip' ? createGunzip() : new PassThrough()).on('error', ignore);
  const cut = (): unknown => request.complete || body.destroy(badRequest('The upload was cut short'));
  if (request.destroyed) cut();
  request.once('close', cut);
  return body;
}

async function eachPart(
  request: IncomingMessage,
  take: (filename: string | undefined, content: Readable) => Promise<void>,
): Promise<void> {
  const done = deferred();
  const malformed = (error: unknown): void => {
    done.reject(badRequest(`Malformed multipart body: ${messageOf(error)}`));
  };
  let queue = Promise.resolve();
  let current: Readable | undefined;
  try {
    const parser = new Busboy({
      headers: { ...request.headers, 'content-type': headerOf(request, 'content-type') ?? '' },
      preservePath: true,
      isPartAFile: (field) => field === 'file',
      limits: { files: maxFilesPerRequest, fields: 0 },
    });
    parser.on('file', (_field, content, filename: string | undefined) => {
      content.on('error', malformed);
      queue = queue.then(() => {
        current = content;
        return take(filename, content);
      });
      queue.catch(done.reject);
    });
    parser.on('filesLimit', () => {
      done.reject(badRequest(`A request may carry at most ${maxFilesPerRequest} files`));
    });
    parser.on('error', malformed).on('finish', () => void queue.then(done.resolve, ignore));
    bodyOf(request).on('error', malformed).pipe(parser);
  } catch (error) {
    malformed(error);
  }
  await done.promise.finally(() => current?.destroy());
}

/** `GET` and `POST /files`. Both stream, so a file of any size takes the same memory. */
export async function transferFile(
  sandbox: LiveSandbox,
  request: IncomingMessage,
  response: ServerResponse,
  query: URLSearchParams,
): Promise<void> {
  const { files } = sandbox.guest;
  const given = query.get('path') ?? '';
  const userName = query.get('username') ?? '';
  let path = given;
  try {
    const user = await files.findUser(userName || sandbox.defaults.user);
    if (request.method === 'GET') {
      path = resolvePath(sandbox, user, given);
      const content = files.read(path);
      try {
        const first = await content.next();
        response.setHeader('content-type', 'application/octet-stream');
        if (first.done) {
          response.setHeader('content-length', 0).end();
          return;
        }
        response.write(first.value);
        await pipeline(content, response);
        return;
      } finally {
        await content.return();
      }
    }

    const metadata = metadataOf(request);
    const hasMetadata = Object.keys(metadata).length > 0;
    const written: object[] = [];
    const save = async (name: string | undefined, content: Readable): Promise<void> => {
      if (!name) throw badRequest('A path is required: as the path parameter, or as the filename of each part');
      path = resolvePath(sandbox, user, name);
      await files.write(path, user, content);
      await files.setMetadata(path, metadata).catch((error: unknown) => {
        if (hasMetadata || !isGuestError(error)) throw error;
      });
      written.push({ name: posix.basename(path), path, type: 'file', ...(hasMetadata && { metadata }) });
    };
    if (headerOf(request, 'content-type')?.startsWith('multipart/')) {
      await eachPart(request, async (filename, content) => {
        if (given && written.length > 0) throw badRequest('With a path parameter, a request may carry only one file');
        await save(given || filename, content);
      });
    } else {
      await save(given, bodyOf(request));
    }
    sendJson(response, 200, written);
  } catch (error) {
    const isBadGzip = errnoOf(error)?.startsWith('Z_');
    const { status, message } = failureOf(
      isBadGzip ? badRequest(`Malformed gzip body: ${messageOf(error)}`) : error,
      path,
    );
    request.unpipe().resume();
    sendJson(response, status, { code: status, message });
  }
}
