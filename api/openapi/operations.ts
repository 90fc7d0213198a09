/** Each route, with the schemas that it parses and answers by. A test holds this to the routes that are registered. */
import { z } from 'zod';
import * as episode from '../../domain/rl/episode.js';
import { resultsPageSchema, rolloutRequestSchema, rolloutViewSchema } from '../../domain/rl/rollout.js';
import { taskIdSchema, taskRequestSchema } from '../../domain/rl/task.js';
import * as views from '../../domain/http/views.js';
import { pagingSchema, timeoutSchema } from '../requests.js';
import { promptsSchema } from '../rl/episodes.js';
import { resultsQuerySchema } from '../rl/rollouts.js';
import { rollbackSchema, waitQuerySchema } from '../routes/coppice-sandboxes.js';
import { createSchema } from '../routes/create.js';
import * as lifecycle from '../routes/lifecycle.js';
import { listSchema } from '../routes/list.js';
import { networkSchema } from '../routes/network.js';
import { latestMetricsSchema, logsSchema, metricsSchema } from '../routes/observation.js';
import { snapshotListSchema, snapshotSchema } from '../routes/snapshots.js';
import { treeQuerySchema } from '../routes/trees.js';
import { deferralSchema, requestSchema, statusSchema } from '../templates/builds.js';
import { assignTagsSchema, buildListSchema, publishSchema, removeTagsSchema } from '../templates/names.js';
import { recipeSchema } from '../templates/recipe.js';

export interface Operation {
  readonly query?: z.ZodObject;
  readonly body?: z.ZodType | 'archive';
  /** Absent where E2B's own specification has it. */
  readonly answer?: z.ZodType;
  readonly takesKey?: true;
  readonly isPublic?: true;
}

type Row = readonly [summary: string, status: number, operation?: Operation];

const wait = { query: waitQuerySchema };
const create: Row = ['Create a sandbox', 201, { body: createSchema, takesKey: true }];
const connect = (timeout: z.ZodType<number>): Row => [
  'Resume a sandbox if it is paused (201), and extend its life',
  200,
  { body: lifecycle.connectSchema(timeout) },
];
const logs: Row = ["A sandbox's events", 200, { query: logsSchema }];
const publish: Row = ['Mark a template as public', 200, { body: publishSchema }];

export const e2bOperations: Readonly<Record<string, Row>> = {
  'GET /health': ['Whether the API serves', 204, { isPublic: true }],
  'POST /sandboxes': create,
  'POST /v2/sandboxes': create,
  'GET /sandboxes': ['The running sandboxes', 200, { query: listSchema.pick({ metadata: true }) }],
  'GET /v2/sandboxes': ['The sandboxes, in pages', 200, { query: listSchema }],
  'GET /sandboxes/metrics': ['The latest metrics of several sandboxes', 200, { query: latestMetricsSchema }],
  'GET /sandboxes/{id}': ['A sandbox', 200],
  'DELETE /sandboxes/{id}': ['Kill a sandbox', 204],
  'POST /sandboxes/{id}/connect': connect(timeoutSchema),
  'POST /v2/sandboxes/{id}/connect': connect(timeoutSchema.default(300)),
  'POST /sandboxes/{id}/resume': [
    'Resume a paused sandbox',
    201,
    { body: lifecycle.connectSchema(timeoutSchema.default(15)) },
  ],
  'POST /sandboxes/{id}/timeout': ['Set when a sandbox ends', 204, { body: lifecycle.setTimeoutSchema }],
  'POST /sandboxes/{id}/refreshes': ["Extend a sandbox's life", 204, { body: lifecycle.refreshSchema }],
  'POST /sandboxes/{id}/pause': ['Pause a sandbox', 204, { ...wait, body: lifecycle.pauseSchema }],
  'PUT /sandboxes/{id}/paused-retention': [
    'Set how long a paused sandbox is kept',
    204,
    { body: lifecycle.pausedRetentionSchema },
  ],
  'POST /sandboxes/{id}/fork': ['Fork a sandbox', 201, { body: lifecycle.forkSchema, takesKey: true }],
  'PUT /sandboxes/{id}/network': ["Replace a sandbox's outbound rules", 204, { body: networkSchema }],
  'GET /sandboxes/{id}/metrics': ["A sandbox's recent metrics", 200, { query: metricsSchema }],
  'GET /sandboxes/{id}/logs': logs,
  'GET /v2/sandboxes/{id}/logs': logs,
  'POST /sandboxes/{id}/snapshots': ['Snapshot a sandbox', 201, { ...wait, body: snapshotSchema, takesKey: true }],
  'GET /snapshots': ['The snapshots, in pages', 200, { query: snapshotListSchema }],
  'GET /templates': ['The templates', 200],
  'GET /v2/templates': ['The templates, in pages', 200, { query: pagingSchema }],
  'POST /v3/templates': ['Ask for a build', 202, { body: requestSchema }],
  'GET /v2/templates/{id}': ['A template', 200],
  'PATCH /templates/{id}': publish,
  'PATCH /v2/templates/{id}': publish,
  'DELETE /templates/{id}': ['Delete a template, a snapshot or one tag', 204],
  'GET /templates/aliases/{id}': ['Look a template up by name', 200],
  'GET /templates/{id}/builds': ["A template's builds, in pages", 200, { query: buildListSchema }],
  'POST /v2/templates/{id}/builds/{buildId}': [
    'Start a build, or defer it to a rollout',
    202,
    { body: recipeSchema.extend(deferralSchema.shape) },
  ],
  'GET /templates/{id}/builds/{buildId}/status': ['How a build stands, and its log', 200, { query: statusSchema }],
  'GET /templates/{id}/files/{hash}': ['A signed URL for an upload', 201],
  'PUT /templates/{id}/files/{hash}': ['Upload to a signed URL', 200, { body: 'archive', isPublic: true }],
  'GET /templates/{id}/tags': ["A template's tags", 200],
  'POST /templates/tags': ['Tag a build', 201, { body: assignTagsSchema }],
  'DELETE /templates/tags': ['Remove tags', 204, { body: removeTagsSchema }],
};

const sandbox = { answer: views.sandboxViewSchema };
const job = { answer: views.jobViewSchema };
const anEpisode = { answer: episode.episodeViewSchema };
const aRollout = { answer: rolloutViewSchema };

/** Under /coppice/v1. */
export const ownOperations: Readonly<Record<string, Row>> = {
  'GET /info': ["Where Temporal's UI is", 200, { answer: views.infoViewSchema }],
  'GET /openapi.json': ['This document', 200, { answer: z.looseObject({}) }],
  'GET /sandboxes': [
    'The live sandboxes, in pages',
    200,
    { query: pagingSchema, answer: z.array(views.nodeViewSchema) },
  ],
  'GET /sandboxes/{id}': ["A sandbox's host, lineage, health and checkpoint", 200, { ...wait, ...sandbox }],
  'GET /sandboxes/{id}/tree': ['The whole fork tree', 200, { query: treeQuerySchema, answer: views.treeViewSchema }],
  'POST /sandboxes/{id}/checkpoint': ['Take a checkpoint', 200, { ...wait, ...sandbox }],
  'POST /sandboxes/{id}/rollback': [
    'Return a sandbox to one of its snapshots',
    200,
    { body: rollbackSchema, ...sandbox },
  ],
  'GET /hosts': ['The fleet', 200, { answer: z.array(views.hostViewSchema) }],
  'GET /hosts/unreadable': [
    'Hosts with a damaged or newer record',
    200,
    { answer: z.array(views.unreadableHostViewSchema) },
  ],
  'POST /hosts/{id}/removal': ['Start to remove a dead host', 202, job],
  'GET /hosts/{id}/removal': ['How the last removal stands', 200, job],
  'POST /hosts/{id}/drain': ['Start a drain', 202, job],
  'GET /hosts/{id}/drain': ['How the last drain stands', 200, job],
  'DELETE /hosts/{id}/drain': ['Let a host take sandboxes again', 204],
  'POST /gc': ['Start a collection', 202, job],
  'GET /gc': ['How the last collection stands', 200, job],
  'POST /templates/{id}/builds/{buildId}/cancel': ['Stop a build that has not ended', 204],
  'POST /task-files': ["Upload a folder of a task's", 201, { body: 'archive', answer: z.object({ id: z.string() }) }],
  'POST /tasks': ['Add a task', 201, { body: taskRequestSchema, answer: z.object({ taskId: taskIdSchema }) }],
  'POST /episodes': [
    'Start an episode',
    201,
    {
      body: episode.resetSchema,
      answer: episode.episodeViewSchema.extend({ instruction: z.string() }),
      takesKey: true,
    },
  ],
  'GET /episodes/{id}': ['An episode', 200, anEpisode],
  'DELETE /episodes/{id}': ['Close an episode', 200, anEpisode],
  'POST /episodes/{id}/steps': [
    'Take a step',
    200,
    { body: episode.stepRequestSchema, answer: episode.stepResultSchema },
  ],
  'GET /episodes/{id}/steps/{index}': ["A step's result", 200, { answer: episode.stepResultSchema }],
  'POST /episodes/{id}/checkpoint': ['Take a checkpoint', 200, { body: episode.checkpointRequestSchema, ...anEpisode }],
  'POST /episodes/{id}/branch': [
    'Branch an episode',
    201,
    { body: episode.branchRequestSchema, answer: z.array(episode.episodeViewSchema), takesKey: true },
  ],
  'POST /episodes/{id}/grade': [
    'Grade a fork of an episode',
    200,
    { body: episode.gradeRequestSchema, answer: episode.gradeSchema },
  ],
  'GET /episodes/{id}/trajectory': [
    'The trajectory, in ATIF',
    200,
    { query: promptsSchema, answer: z.looseObject({}) },
  ],
  'POST /rollouts': ['Start a rollout', 201, { body: rolloutRequestSchema, ...aRollout, takesKey: true }],
  'GET /rollouts': ['The rollouts, in pages', 200, { query: pagingSchema, answer: z.array(rolloutViewSchema) }],
  'GET /rollouts/{id}': ['A rollout', 200, aRollout],
  'GET /rollouts/{id}/results': [
    'Finished groups, from a cursor on',
    200,
    { query: resultsQuerySchema, answer: resultsPageSchema },
  ],
  'POST /rollouts/{id}/pause': ['Pause a rollout', 200, aRollout],
  'POST /rollouts/{id}/resume': ['Resume a rollout', 200, aRollout],
  'POST /rollouts/{id}/cancel': ['Cancel a rollout', 200, aRollout],
};
