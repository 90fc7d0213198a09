import { setTimeout as sleep } from 'node:timers/promises';
import { fileURLToPath } from 'node:url';
import type { Client } from '@temporalio/client';
import { createBuildControlActivities } from '../activities/build.js';
import { createControlActivities } from '../activities/control.js';
import { asActivities } from '../activities/failures.js';
import { createMaintenanceActivities } from '../activities/maintenance.js';
import { createRlControlActivities } from '../activities/rl/control.js';
import { surveyFleet } from '../activities/survey.js';
import { createWebhookActivities } from '../activities/webhooks.js';
import { bootsOn } from '../api/temporal/boot-workflows.js';
import { SandboxWorkflows } from '../api/temporal/sandbox-workflows.js';
import { WorkflowClient } from '../api/temporal/workflow-client.js';
import { backoffMs } from '../domain/async.js';
import { type Config, leaseMsOf } from '../domain/process/config.js';
import { problemOf } from '../domain/errors.js';
import type { Logger } from '../domain/process/log.js';
import { retries } from '../domain/process/metrics.js';
import { controlQueue, fleetQueue, maintenanceQueue, policyQueue, webhookQueue } from '../domain/temporal/names.js';
import { Catalog } from '../storage/catalog/catalog.js';
import { TemplateBoots } from '../storage/catalog/template-boots.js';
import { openStore } from '../storage/stores/open-store.js';
import { observeFleet } from './fleet-metrics.js';
import { watchesOn } from './host-watch.js';
import { openKeys } from './keys.js';
import { ensureSearchAttributes } from './search-attributes.js';
import { createTemporalClient } from './temporal-client.js';
import { createWorkers } from './temporal-worker.js';

export const workflowBundlePath = fileURLToPath(new URL('../workflow-bundle.js', import.meta.url));

/** Activities at once. Most only wait, for a model or for a sandbox. */
const slots = { control: 2000, policy: 4000, fleet: 200, maintenance: 8, webhooks: 200 };
/** So that one which an operator has terminated comes back. */
const restartStandingEveryMs = 60_000;

/** Starts the workflows that a cluster always has, unless they run. */
async function keepStandingWorkflows(client: Client, config: Config, log: Logger): Promise<never> {
  const start = (type: string, workflowId: string, ...args: unknown[]) =>
    client.workflow.start(type, {
      workflowId,
      args,
      taskQueue: controlQueue,
      workflowIdConflictPolicy: 'USE_EXISTING',
    });
  let hasStartedFill = false;
  for (let failures = 0; ;) {
    try {
      await start('surveyFleet', 'fleet-survey');
      await start('collectGarbageHourly', 'gc-hourly', config.gcGraceSeconds * 1000);
      if (!hasStartedFill) await start('fillIndexes', 'indexes');
      hasStartedFill = true;
      failures = 0;
      await sleep(restartStandingEveryMs);
    } catch (error) {
      log.warn({ cause: problemOf(error).message }, "cannot start the fleet's survey and garbage collection yet");
      retries.inc({ work: 'scheduleCollection', cause: problemOf(error).type });
      await sleep(backoffMs(failures++, 1000, restartStandingEveryMs));
    }
  }
}

export async function run(config: Config, log: Logger): Promise<void> {
  const client = createTemporalClient(config);
  const catalog = new Catalog(await openStore(config));
  const keys = await openKeys(config, catalog.store, log);
  observeFleet(catalog.fleet);
  const workflows = new SandboxWorkflows(client, config.timeScale);
  const boots = new TemplateBoots(catalog, bootsOn(new WorkflowClient(client), keys, config.timeScale));
  const control = createControlActivities(catalog, workflows, config);
  const rl = createRlControlActivities(catalog, workflows, keys, config, boots);
  const survey = { surveyFleet: () => surveyFleet(catalog.fleet, watchesOn(client), leaseMsOf(config)) };
  const workers = await createWorkers(config, log, [
    // The SDK sizes its cache of workflows by the heap. One that is not cached is replayed when it is next needed.
    {
      taskQueue: controlQueue,
      workflowBundle: { codePath: workflowBundlePath },
      // With those of the other queues, which the workflows of an earlier release call here.
      activities: { ...control, ...rl, ...createBuildControlActivities(catalog, keys) },
      maxConcurrentActivityTaskExecutions: slots.control,
      // Or a killed worker would stall its workflows for 10 s.
      stickyQueueScheduleToStartTimeout: Math.round(1000 * config.timeScale),
    },
    { taskQueue: policyQueue, activities: rl, maxConcurrentActivityTaskExecutions: slots.policy },
    {
      taskQueue: fleetQueue,
      activities: { ...control, ...asActivities(survey, 'by table', ['surveyFleet']) },
      maxConcurrentActivityTaskExecutions: slots.fleet,
    },
    {
      taskQueue: maintenanceQueue,
      activities: createMaintenanceActivities(catalog, workflows, config, keys),
      maxConcurrentActivityTaskExecutions: slots.maintenance,
      maxConcurrentActivityTaskPolls: 2,
    },
    {
      taskQueue: webhookQueue,
      activities: createWebhookActivities(catalog.teams, keys, config),
      maxConcurrentActivityTaskExecutions: slots.webhooks,
      maxConcurrentActivityTaskPolls: 2,
    },
  ]);
  await ensureSearchAttributes(client, config.temporalNamespace, log);
  void keepStandingWorkflows(client, config, log);
  log.info('polling');
  await Promise.all(workers.map((worker) => worker.run()));
}
