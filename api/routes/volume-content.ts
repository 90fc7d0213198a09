/** The files in a volume. These routes take the volume's token, and no API key. */
import { STATUS_CODES } from 'node:http';
import { posix } from 'node:path';
import { Readable } from 'node:stream';
import { z } from 'zod';
import { CoppiceError, errorTable, problemOf } from '../../domain/errors.js';
import { volumeLimits } from '../../domain/volumes/volume.js';
import { storeContent } from '../../storage/volumes/editor.js';
import { type Entry, PathError } from '../../storage/volumes/entries.js';
import type { VolumeReader } from '../../storage/volumes/reader.js';
import { requireVolumeToken } from '../access/volume-tokens.js';
import { withUnreadBodies } from '../bodies.js';
import { type Api, asInE2b, idParams, noContent } from '../declarations.js';
import type { Services } from '../services.js';
import { uploadIdleMs, UploadQueue } from '../upload-queue.js';
import { errorView, isoTime } from '../views.js';

const pathQuery = z.object({
  path: z
    .string()
    .min(1)
    .transform((path) => posix.resolve('/', path)),
});
const owner = z.coerce
  .number()
  .int()
  .min(0)
  .max(2 ** 32 - 2)
  .optional();
const attributesSchema = z.object({
  uid: owner,
  gid: owner,
  mode: z.coerce.number().int().min(0).max(0o7777).optional(),
});
const makingQuery = pathQuery.extend({ ...attributesSchema.shape, force: z.stringbool().default(false) });
const listQuery = pathQuery.extend({ depth: z.coerce.number().int().min(1).max(volumeLimits.listDepth).default(1) });

const statView = (path: string, { type, size, mode, uid, gid, atime, mtime, ctime, target }: Entry) => ({
  name: posix.basename(path) || '/',
  type,
  path,
  size,
  mode,
  uid,
  gid,
  target,
  atime: isoTime(atime),
  mtime: isoTime(mtime),
  ctime: isoTime(ctime),
});

async function listDeep(reader: VolumeReader, top: string, depth: number) {
  const views: ReturnType<typeof statView>[] = [];
  const folders = [{ path: top, entry: await reader.stat(top, 'directory'), level: 1 }];
  for (const folder of folders) {
    for (const [name, entry] of await reader.list(folder.entry, '', volumeLimits.listedEntries + 1)) {
      const path = posix.join(folder.path, name);
      if (views.push(statView(path, entry)) > volumeLimits.listedEntries) {
        throw new CoppiceError('BadRequest', `A list may have at most ${volumeLimits.listedEntries} entries`);
      }
      if (entry.type === 'directory' && folder.level < depth) folders.push({ path, entry, level: folder.level + 1 });
    }
  }
  return views;
}

export function volumeContentRoutes(app: Api, services: Services): void {
  const { contents } = services.catalog.volumes;
  const uploads = new UploadQueue(volumeLimits.transfersAtOnce, volumeLimits.transfersWaiting);
  const config = { isPublic: true, takesVolumeToken: true };

  app.addHook('onRequest', ({ headers, params }) =>
    requireVolumeToken(services, headers.authorization, (params as { id: string }).id),
  );
  // Here E2B's `code` is a word.
  app.setErrorHandler((error, _request, reply) => {
    if (!(error instanceof CoppiceError) || errorTable[error.type].status >= 429) throw error;
    const { code, message } = errorView(problemOf(error));
    return reply.code(code).send({ code: STATUS_CODES[code]?.toLowerCase().replaceAll(' ', '_'), message });
  });

  app.get('/volumecontent/:id/path', {
    config,
    schema: { summary: 'What is at a path', params: idParams, querystring: pathQuery, response: { 200: asInE2b } },
    handler: async ({ params, query: { path } }) => statView(path, await (await contents.open(params.id)).stat(path)),
  });

  app.patch('/volumecontent/:id/path', {
    config,
    schema: {
      summary: 'Change an owner or a mode',
      params: idParams,
      querystring: pathQuery,
      body: attributesSchema,
      response: { 200: asInE2b },
    },
    handler: async ({ params, query: { path }, body }) =>
      statView(path, await contents.edit(params.id, (editor) => editor.setAttributes(path, body))),
  });

  app.delete('/volumecontent/:id/path', {
    config,
    schema: {
      summary: 'Delete a file, or a directory with all in it',
      params: idParams,
      querystring: pathQuery,
      response: { 204: noContent },
    },
    async handler({ params, query: { path } }, reply) {
      if (path === '/') throw new CoppiceError('BadRequest', "A volume's root cannot be deleted");
      await contents.edit(params.id, (editor) => editor.remove(path, true));
      return reply.code(204).send();
    },
  });

  app.get('/volumecontent/:id/dir', {
    config,
    schema: { summary: 'List a directory', params: idParams, querystring: listQuery, response: { 200: asInE2b } },
    handler: async ({ params, query }) => listDeep(await contents.open(params.id), query.path, query.depth),
  });

  app.post('/volumecontent/:id/dir', {
    config,
    schema: { summary: 'Make a directory', params: idParams, querystring: makingQuery, response: { 201: asInE2b } },
    async handler({ params, query: { path, force, ...making } }, reply) {
      const entry = await contents.edit(params.id, (editor) =>
        force ? editor.makeFolders(path, making) : editor.make(path, { ...making, type: 'directory' }),
      );
      return reply.code(201).send(statView(path, entry));
    },
  });

  app.get('/volumecontent/:id/file', {
    config,
    schema: { summary: 'Read a file', params: idParams, querystring: pathQuery, response: { 200: asInE2b } },
    async handler({ params, query }, reply) {
      const reader = await contents.open(params.id);
      const file = await reader.stat(query.path, 'file');
      const content = Readable.from(reader.read(file), {
        objectMode: false,
        signal: AbortSignal.timeout(volumeLimits.transferMs),
      });
      return reply.type('application/octet-stream').header('content-length', file.size).send(content);
    },
  });

  withUnreadBodies(app, (scope) => {
    scope.put('/volumecontent/:id/file', {
      config,
      schema: {
        summary: 'Write a file, whole or not at all',
        params: idParams,
        querystring: makingQuery,
        response: { 201: asInE2b },
      },
      async handler({ params, query: { path, force, ...making }, headers, raw }, reply) {
        if (Number(headers['content-length']) > volumeLimits.fileBytes) throw new PathError('EFBIG', path);
        const startedAt = Date.now();
        const content = await uploads.run(async () => {
          // Or the blocks would lie where no collection looks.
          await contents.head(params.id);
          raw.setTimeout(uploadIdleMs, () => raw.destroy());
          return storeContent(
            contents.objectsOf(params.id),
            path,
            raw.iterator({ destroyOnReturn: false }) as AsyncIterable<Buffer>,
          );
        });
        if (Date.now() - startedAt > volumeLimits.transferMs) {
          throw new CoppiceError(
            'BadRequest',
            `An upload may take at most ${volumeLimits.transferMs / 3600_000} hours`,
          );
        }
        const entry = await contents.edit(params.id, (editor) => editor.putFile(path, making, content, force));
        return reply.code(201).send(statView(path, entry));
      },
    });
  });
}
