import { posix } from 'node:path';
import type { Readable } from 'node:stream';
import { Semaphore } from 'async-mutex';
import type { FastifyInstance } from 'fastify';
import { Parser, type ReadEntry } from 'tar';
import { deferred } from '../../domain/async.js';
import { CoppiceError, messageOf } from '../../domain/errors.js';
import { rlLimits } from '../../domain/rl/limits.js';
import { taskRequestSchema } from '../../domain/rl/task.js';
import { Bundle, type Entry } from '../../storage/rl/bundles.js';
import { parse } from '../requests.js';
import type { Services } from '../services.js';

const uploadsAtOnce = 4;
const uploadsWaiting = 256;
const idleMs = 120_000;
const types: Readonly<Record<string, Entry['type']>> = {
  File: 'file',
  OldFile: 'file',
  Directory: 'folder',
  SymbolicLink: 'link',
};

function readArchive(body: Readable): Promise<Bundle> {
  const bundle = new Bundle("A task's files");
  const done = deferred<Bundle>();
  const refuse = (error: unknown): void => {
    body.unpipe().resume();
    done.reject(
      error instanceof CoppiceError
        ? error
        : new CoppiceError('BadRequest', `The body is not a whole tar archive: ${messageOf(error)}`),
    );
  };
  const guarded =
    <Given>(work: (given: Given) => void) =>
    (given: Given): void => {
      try {
        work(given);
      } catch (error) {
        refuse(error);
      }
    };
  const take = (entry: ReadEntry): void => {
    const path = posix.normalize(entry.path).replace(/(.)\/$/, '$1');
    const type = types[entry.type];
    if (type === undefined) {
      throw new CoppiceError(
        'BadRequest',
        `${path} is a ${entry.type}; only files, folders and symbolic links are taken`,
      );
    }
    if (/^(\/|\.\.(\/|$))/.test(path)) throw new CoppiceError('BadRequest', `${path} is outside the archive's folder`);
    bundle.reserve(entry.size);
    const pieces: Buffer[] = [Buffer.from(entry.linkpath ?? '')];
    const add = (): void =>
      bundle.add({ path, type, mode: (entry.mode ?? 0o644) & 0o7777, content: Buffer.concat(pieces) });
    entry.on('data', (data) => void pieces.push(data)).on('end', () => void (path === '.' || guarded(add)(undefined)));
  };
  const parser = new Parser({ strict: true, onReadEntry: guarded(take) });
  parser.on('error', refuse).on('end', () => done.resolve(bundle));
  let bytes = 0;
  body.on(
    'data',
    (data: Buffer) => (bytes += data.length) > 2 * rlLimits.bundleBytes && guarded(bundle.reserve.bind(bundle))(bytes),
  );
  body.on('error', refuse).pipe(parser);
  return done.promise;
}

export function taskRoutes(app: FastifyInstance, { catalog: { rl, templates }, keys }: Services): void {
  app.post('/coppice/v1/tasks', async (request, reply) => {
    const task = parse(taskRequestSchema, request.body);
    for (const environment of [task.environment, task.verifier.environment]) {
      if (environment && !(await rl.tasks.builds.recipeOf(environment.template))) {
        await templates.resolve(environment.template);
      }
    }
    return reply.code(201).send({ taskId: await rl.tasks.add(task, keys) });
  });

  const turns = new Semaphore(uploadsAtOnce);
  // In a scope of its own, where a body is left unread for the handler.
  void app.register((scope, _options, registered) => {
    scope.removeAllContentTypeParsers();
    scope.addContentTypeParser('*', (_request, _body, done) => done(null));
    let arrivals = 0;
    scope.post('/coppice/v1/task-files', async ({ raw }, reply) => {
      if (arrivals >= uploadsAtOnce + uploadsWaiting) {
        throw new CoppiceError('Busy', `${uploadsWaiting} uploads are already waiting`);
      }
      arrivals++;
      const storing = turns.runExclusive(async () => {
        if (raw.destroyed) throw new CoppiceError('BadRequest', 'The upload was cut short');
        raw.setTimeout(idleMs, () => raw.destroy(new Error('it stalled')));
        return rl.bundles.put(await readArchive(raw));
      });
      return reply.code(201).send({ id: await storing.finally(() => arrivals--) });
    });
    registered();
  });
}
