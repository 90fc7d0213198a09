import { finished } from 'node:stream/promises';
import { setTimeout as sleep } from 'node:timers/promises';
import type { FastifyInstance, FastifyReply, FastifyRequest } from 'fastify';
import { z } from 'zod';
import { ignore, mapLimited } from '../../domain/async.js';
import { CoppiceError, hasType, problemOf } from '../../domain/errors.js';
import { randomId } from '../../domain/keys.js';
import { actionOf, resultOf } from '../../domain/rl/actions.js';
import { toAtif } from '../../domain/rl/atif.js';
import * as schemas from '../../domain/rl/episode.js';
import { rlLimits } from '../../domain/rl/limits.js';
import type { EpisodeRecord, EpisodeUpdates } from '../../domain/rl/messages.js';
import { finalAgentError, withFinalGrade } from '../../domain/rl/outcomes.js';
import type { Idempotency } from '../../domain/sandbox/sandbox.js';
import { episodeWorkflowId } from '../../domain/temporal/names.js';
import { pathOf } from '../../storage/rl/rl-catalog.js';
import { needsOf } from '../../storage/rl/task-builds.js';
import { idempotencyOf, parse } from '../requests.js';
import type { Services } from '../services.js';
import { throwFailureOf } from '../temporal/calls.js';
import { errorView } from '../views.js';
import { describe, idOf, notFound, promptMs, start, update } from './workflows.js';

/** Set-ups, steps and verifiers have deadlines of their own, and a call lasts as long as they do. */
const waitMs = 24 * 3600_000;
const pollMs = 250;

export const promptsSchema = z.object({ prompts: z.enum(['whole', 'compact']).default('whole') });

type Reset = z.output<typeof schemas.resetSchema>;

/** It failed before it had a sandbox, so whoever asked for it was refused. */
function neverStarted({ status, memo }: { status: string; memo: { view?: schemas.EpisodeView } }): boolean {
  return status === 'failed' && (!memo.view || (memo.view.generation === 0 && memo.view.sandboxId === null));
}

export class Episodes {
  constructor(private readonly services: Services) {}

  /** A workflow that was terminated, or is of an earlier release, gave its episode no outcome. */
  async read(episodeId: string): Promise<EpisodeRecord & { isStepping?: boolean }> {
    const record = await this.#find(episodeId);
    return { ...record, view: withFinalGrade(record.view) };
  }

  async #find(episodeId: string): Promise<EpisodeRecord & { isStepping?: boolean }> {
    const described = await describe(this.services, episodeWorkflowId(episodeId));
    const { view, lasting, stepping } = (described?.memo ?? {}) as {
      view?: schemas.EpisodeView;
      lasting?: Omit<EpisodeRecord, 'view'>;
      stepping?: true;
    };
    if (described && view && lasting) {
      if (described.isOpen || view.endedAt !== null) {
        return { ...lasting, view, isStepping: described.isOpen && stepping };
      }
      return {
        ...lasting,
        view: { ...view, state: 'failed', reason: `Its workflow was ${described.status}`, endedAt: described.closedAt },
      };
    }
    const stored = await this.services.catalog.rl.episodes.get(episodeId);
    if (!stored) throw notFound('Episode', episodeId);
    return stored;
  }

  async send<Name extends keyof EpisodeUpdates>(
    episodeId: string,
    name: Name,
    request: EpisodeUpdates[Name]['request'],
  ) {
    const options = { waitMs, updateId: name === 'started' ? name : undefined };
    const answer = await update(this.services, episodeWorkflowId(episodeId), name, request ?? {}, options);
    if (answer) return answer.result as EpisodeUpdates[Name]['result'];
    const { view } = await this.read(episodeId);
    const blamed = finalAgentError(view);
    if (blamed && name === 'grade') return blamed as EpisodeUpdates[Name]['result'];
    const reason = blamed?.error ?? view.reason;
    throw new CoppiceError('WrongState', `Episode ${episodeId} has ended${reason ? `: ${reason}` : ''}`);
  }

  /** Its workflow checks this too, but only after it has stored the task. */
  async #requireTemplates({ task }: Reset): Promise<void> {
    const { rl, templates } = this.services.catalog;
    for (const { template } of typeof task === 'string' ? needsOf(await rl.tasks.get(task)) : [task]) {
      await templates.resolve(template);
    }
  }

  /** A call that is refused does not use its key up. */
  async open(episodeId: string, reset: Reset, idempotency: Idempotency | undefined): Promise<void> {
    const workflowId = episodeWorkflowId(episodeId);
    const earlier = idempotency && (await describe(this.services, workflowId));
    const replacesFailed = earlier !== undefined && neverStarted(earlier);
    if (!earlier || replacesFailed) await this.#requireTemplates(reset);
    // Nothing reads a task's metadata, and it has no limit of its own.
    const input = {
      ...reset,
      task: typeof reset.task === 'string' ? reset.task : { ...reset.task, metadata: undefined },
    };
    await start(this.services, { type: 'episode', workflowId, input, summary: 'Episode', idempotency, replacesFailed });
  }

  async close(episodeId: string): Promise<void> {
    const options = { waitMs: 55_000 * this.services.config.timeScale };
    await update(this.services, episodeWorkflowId(episodeId), 'close', {}, options);
  }

  async started(episodeId: string) {
    try {
      return await this.send(episodeId, 'started', undefined);
    } catch (error) {
      // One that failed before anyone waited for it left its cause as the workflow's result.
      if (hasType(error, 'WrongState', 'NotFound')) {
        await throwFailureOf(this.services.temporal, episodeWorkflowId(episodeId), promptMs);
      }
      throw error;
    }
  }

  /** Temporal takes only ten updates at once, which a client that repeats a long step would use up. */
  async step(episodeId: string, request: z.output<typeof schemas.stepRequestSchema>, reply: FastifyReply) {
    const { index, generation, timeoutSeconds, ...decision } = request;
    for (; (await this.read(episodeId)).isStepping; await sleep(pollMs)) {
      if (reply.raw.destroyed) throw new CoppiceError('BadRequest', 'The caller has gone');
    }
    const source = await this.services.catalog.rl.sourceOf(actionOf(decision, index));
    const action = 'actionId' in source ? source : decision;
    try {
      const result = await this.send(episodeId, 'step', { index, generation, timeoutSeconds, ...action });
      // A long command comes back from Temporal cut.
      if (!('actionId' in source) || result.command === decision.command) return result;
      return resultOf(await this.services.catalog.rl.steps.get(pathOf(await this.read(episodeId)), index), index);
    } catch (error) {
      if ('actionId' in source && hasType(error, 'BadRequest', 'WrongPosition', 'WrongState')) {
        await this.services.catalog.rl.scratch.delete(source.actionId).catch(ignore);
      }
      throw error;
    }
  }
}

export function episodeRoutes(app: FastifyInstance, services: Services): void {
  const { rl } = services.catalog;
  const episodes = new Episodes(services);

  /** A refusal for being at the wrong place also says where to go on from. */
  function route(
    method: 'GET' | 'POST' | 'DELETE',
    path: string,
    work: (id: string, request: FastifyRequest, reply: FastifyReply) => Promise<unknown>,
  ) {
    app.route({
      method,
      url: `/coppice/v1/episodes/:id${path}`,
      bodyLimit: path === '/steps' ? rlLimits.actionBytes : undefined,
      config: { takesModelText: path === '/steps' },
      async handler(request, reply) {
        const episodeId = idOf(request, 'Episode');
        try {
          return await work(episodeId, request, reply);
        } catch (error) {
          if (!hasType(error, 'WrongPosition')) throw error;
          const { generation, nextIndex } = (await episodes.read(episodeId)).view;
          return reply.code(409).send({ ...errorView(problemOf(error)), generation, nextIndex });
        }
      },
    });
  }

  /** With no key, a caller who has left or was refused can never learn the episode's id. */
  async function closeUnlessAnswered(episodeId: string, reply: FastifyReply): Promise<void> {
    const hasLeft = await finished(reply.raw).then(
      () => false,
      () => true,
    );
    if (hasLeft || reply.statusCode >= 500) await episodes.close(episodeId);
  }

  app.post('/coppice/v1/episodes', async (request, reply) => {
    const reset = parse(schemas.resetSchema, request.body);
    const idempotency = idempotencyOf(services, request, reset);
    const episodeId = idempotency?.key ?? randomId();
    try {
      await episodes.open(episodeId, reset, idempotency);
    } finally {
      if (!idempotency) closeUnlessAnswered(episodeId, reply).catch(ignore);
    }
    try {
      const view = await episodes.started(episodeId);
      reply.code(201);
      return view;
    } catch (error) {
      // The key is free once the workflow has closed, and a repeat may come at once.
      if (idempotency && !hasType(error, 'OutcomeUnknown')) {
        await throwFailureOf(services.temporal, episodeWorkflowId(episodeId), promptMs).catch(ignore);
      }
      throw error;
    }
  });

  route('GET', '', async (id) => (await episodes.read(id)).view);

  route('DELETE', '', async (id) => {
    await episodes.close(id);
    return (await episodes.read(id)).view;
  });

  route('POST', '/steps', (id, { body }, reply) => episodes.step(id, parse(schemas.stepRequestSchema, body), reply));

  route('GET', '/steps/:index', async (id, { params }) => {
    const { index } = parse(z.object({ index: z.coerce.number().int().min(0) }), params);
    const path = pathOf(await episodes.read(id));
    if (index >= path.length) throw new CoppiceError('NotFound', `Episode ${id} has finished ${path.length} step(s)`);
    return resultOf(await rl.steps.get(path, index), index);
  });

  route('POST', '/checkpoint', (id, { body }) =>
    episodes.send(id, 'checkpoint', parse(schemas.checkpointRequestSchema, body)),
  );

  route('POST', '/grade', (id, { body }) => episodes.send(id, 'grade', parse(schemas.gradeRequestSchema, body)));

  route('POST', '/branch', async (id, request, reply) => {
    const wish = parse(schemas.branchRequestSchema, request.body);
    const idempotency = idempotencyOf(services, request, wish);
    const key = idempotency ? services.keys.digest(`${id} ${idempotency.key} ${idempotency.fingerprint}`) : randomId();
    const ids = await episodes.send(id, 'branch', { ...wish, key });
    // Each starts or fails on its own, and its state says which.
    const views = await mapLimited(ids, 16, (branch) =>
      episodes.started(branch).catch(async (error: unknown) => {
        const { view } = await episodes.read(branch);
        return view.endedAt === null ? { ...view, state: 'failed', reason: problemOf(error).message } : view;
      }),
    );
    return reply.code(201).send(views);
  });

  route('GET', '/trajectory', async (id, { query }) =>
    toAtif(await rl.storyOf(await episodes.read(id)), parse(promptsSchema, query).prompts),
  );
}
