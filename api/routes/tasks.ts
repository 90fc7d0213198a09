import { z } from 'zod';
import { CoppiceError } from '../../domain/errors.js';
import { taskIdSchema, taskRequestSchema } from '../../domain/rl/task.js';
import { addedSetSchema } from '../../domain/rl/task-set.js';
import { worksOf } from '../../storage/rl/tasks.js';
import { withUnreadBodies } from '../bodies.js';
import { whenCallerLeaves } from '../callers.js';
import type { Api } from '../declarations.js';
import { readArchive } from '../rl/task-archive.js';
import { TaskSets } from '../rl/task-sets.js';
import type { Services } from '../services.js';
import { uploadIdleMs, UploadQueue } from '../upload-queue.js';

const uploadsAtOnce = 4;
const uploadsWaiting = 256;

export function taskRoutes(app: Api, { catalog, keys, config }: Services): void {
  const { rl, templates } = catalog;
  const uploads = new UploadQueue(uploadsAtOnce, uploadsWaiting);
  const taskSets = new TaskSets(config.port);

  withUnreadBodies(app, (scope) => {
    scope.post('/coppice/v1/task-files', {
      schema: {
        summary: "Upload a folder of a task's",
        takesArchive: true,
        response: { 201: z.object({ id: z.string() }) },
      },
      async handler({ raw, team }, reply) {
        const id = await uploads.run(async () => {
          if (raw.destroyed) throw new CoppiceError('BadRequest', 'The upload was cut short');
          raw.setTimeout(uploadIdleMs, () => raw.destroy(new Error('it stalled')));
          return rl.bundles.put(await readArchive(raw), team);
        });
        return reply.code(201).send({ id });
      },
    });

    scope.post('/coppice/v1/task-sets', {
      schema: {
        summary: 'Add the tasks of a folder or a JSON Lines file, and build their environments',
        takesArchive: true,
        response: { 200: addedSetSchema },
      },
      async handler({ raw }, reply) {
        const json = await taskSets.add(raw, whenCallerLeaves(reply));
        // It may be large, so it is passed on as the reader wrote it.
        return reply.type('application/json').send(json as never);
      },
    });
  });

  app.post('/coppice/v1/tasks', {
    schema: { summary: 'Add a task', body: taskRequestSchema, response: { 201: z.object({ taskId: taskIdSchema }) } },
    async handler({ body: task, team }, reply) {
      for (const environment of [task.environment, ...worksOf(task).map(({ verifier }) => verifier.environment)]) {
        if (environment && !(await rl.tasks.builds.recipeOf(environment.template, team))) {
          await templates.resolve(environment.template, team);
        }
        await catalog.volumes.requireNamed(team, environment?.volumes);
      }
      return reply.code(201).send({ taskId: await rl.tasks.add(task, keys, team) });
    },
  });
}
