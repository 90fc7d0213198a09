import { setTimeout as sleep } from 'node:timers/promises';
import { fileURLToPath } from 'node:url';
import { type Client, Connection, isGrpcServiceError } from '@temporalio/client';
import { createBuildControlActivities } from '../activities/build.js';
import { createControlActivities } from '../activities/control.js';
import { createRlControlActivities } from '../activities/rl/control.js';
import { SandboxWorkflows } from '../api/temporal/sandbox-workflows.js';
import { backoffMs } from '../domain/async.js';
import { type Config, required } from '../domain/process/config.js';
import { messageOf, problemOf } from '../domain/errors.js';
import { Keys } from '../domain/keys.js';
import type { Logger } from '../domain/process/log.js';
import { retries } from '../domain/process/metrics.js';
import { controlQueue, searchAttributes } from '../domain/temporal/names.js';
import { Catalog } from '../storage/catalog/catalog.js';
import { openStore } from '../storage/stores/open-store.js';
import { createTemporalClient } from './temporal-client.js';
import { createWorker } from './temporal-worker.js';

export const workflowBundlePath = fileURLToPath(new URL('../workflow-bundle.js', import.meta.url));

/** Bounds the heap. A workflow that is not cached is replayed when it is next needed. */
const maxCachedWorkflows = 500;
/** Permission denied, unimplemented and unauthenticated. */
const forbiddenCodes = new Set<number>([7, 12, 16]);
const indexedTypes = { KEYWORD: 2, DATETIME: 6 };

/** Where this is not allowed, as in Temporal Cloud, the operator adds them. */
async function addSearchAttributes({ connection }: Client, namespace: string): Promise<void> {
  if (!(connection instanceof Connection)) throw new Error('The client has no operator service');
  const { operatorService } = connection;
  const { customAttributes } = await operatorService.listSearchAttributes({ namespace });
  const missing = Object.entries(searchAttributes).filter(([name]) => !(name in customAttributes));
  if (missing.length === 0) return;
  const added = Object.fromEntries(missing.map(([name, type]) => [name, indexedTypes[type]]));
  await operatorService.addSearchAttributes({ namespace, searchAttributes: added });
}

/** A Temporal that has only just been set up takes a moment to know its namespace. */
async function ensureSearchAttributes(client: Client, config: Config, log: Logger): Promise<void> {
  for (let attempt = 1; ; attempt++, await sleep(1000)) {
    try {
      return await addSearchAttributes(client, config.temporalNamespace);
    } catch (error) {
      const isForbidden = isGrpcServiceError(error) && forbiddenCodes.has(error.code);
      if (!isForbidden && attempt < 60) continue;
      return log.warn(
        { cause: messageOf(error), searchAttributes },
        'cannot check the search attributes; they must exist',
      );
    }
  }
}

async function scheduleCollection(client: Client, config: Config, log: Logger): Promise<void> {
  const options = {
    workflowId: 'gc-hourly',
    taskQueue: controlQueue,
    workflowIdConflictPolicy: 'USE_EXISTING',
  } as const;
  for (let attempt = 0; ; attempt++) {
    try {
      await client.workflow.start('collectGarbageHourly', { ...options, args: [config.gcGraceSeconds * 1000] });
      return;
    } catch (error) {
      log.warn({ cause: problemOf(error).message }, 'cannot schedule garbage collection yet');
      retries.inc({ work: 'scheduleCollection', cause: problemOf(error).type });
      await sleep(backoffMs(attempt, 1000, 300_000));
    }
  }
}

export async function run(config: Config, log: Logger): Promise<void> {
  const client = createTemporalClient(config);
  const catalog = new Catalog(await openStore(config));
  const keys = new Keys(required(config, 'secret'));
  const workflows = new SandboxWorkflows(client, config.timeScale);
  const worker = await createWorker(config, log, {
    taskQueue: controlQueue,
    workflowBundle: { codePath: workflowBundlePath },
    activities: {
      ...createControlActivities(catalog, workflows, config),
      ...createRlControlActivities(catalog, workflows, keys, config),
      ...createBuildControlActivities(catalog, keys),
    },
    maxCachedWorkflows,
    // Most only wait, for a model or for a sandbox.
    maxConcurrentActivityTaskExecutions: 2000,
    // Or a killed worker would stall its workflows for 10 s.
    stickyQueueScheduleToStartTimeout: Math.round(1000 * config.timeScale),
  });
  await ensureSearchAttributes(client, config, log);
  void scheduleCollection(client, config, log);
  log.info('polling');
  await worker.run();
}
