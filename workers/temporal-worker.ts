import { DefaultLogger, NativeConnection, Runtime, Worker, type WorkerOptions } from '@temporalio/worker';
import type { Config } from '../domain/process/config.js';
import { messageOf } from '../domain/errors.js';
import type { Logger } from '../domain/process/log.js';
import { readyWhen } from '../domain/process/readiness.js';
import { dataConverter } from './data-converter.js';
import { eventSinks, observeActivities, sandboxOfWorkflow } from './observers.js';
import { Patience } from './temporal-patience.js';
import { temporalOptions } from './temporal-client.js';
import { traceActivities } from './trace-interceptors.js';

const expectedLine = /^(Activity failed|Workflow failed|No workflows registered)/;

function installRuntime(log: Logger): void {
  Runtime.install({
    // A signal ends the process at once: every role is built to be killed.
    shutdownSignals: [],
    logger: new DefaultLogger('WARN', ({ level, message, meta }) => {
      const { error, workflowId, activityType } = (meta ?? {}) as Record<string, unknown>;
      const facts = {
        sandboxId: sandboxOfWorkflow(workflowId),
        workflowId,
        activityType,
        cause: error && messageOf(error),
      };
      if (level === 'ERROR') log.error({ ...facts, err: error }, message);
      else if (expectedLine.test(message)) log.info(facts, message);
      else log.warn({ ...meta, ...facts }, message);
    }),
    telemetryOptions: { logging: { filter: { core: 'ERROR', other: 'ERROR' }, forward: {} } },
  });
}

function createOn(connection: NativeConnection, config: Config, log: Logger, options: WorkerOptions): Promise<Worker> {
  return Worker.create({
    connection,
    namespace: config.temporalNamespace,
    dataConverter,
    // The SDK would hold a beat back for 0.8 of its timeout. This sends each at once, for timeouts of 3 s or more.
    maxHeartbeatThrottleInterval: '1 second',
    ...options,
    sinks: { ...(options.workflowBundle && eventSinks(log)), ...options.sinks },
    interceptors: {
      ...options.interceptors,
      activity: [
        observeActivities(log),
        ...(config.tracesUrl === undefined ? [] : [traceActivities]),
        ...(options.interceptors?.activity ?? []),
      ],
    },
  });
}

/** Waits out an outage of Temporal, however long, and throws what waiting cannot cure. They share one connection. */
export async function createWorkers(config: Config, log: Logger, queues: readonly WorkerOptions[]): Promise<Worker[]> {
  installRuntime(log);
  const server = temporalOptions(config);
  const patience = new Patience(config, log);
  const workers: Worker[] = [];
  let connection: NativeConnection | undefined;
  for (;;) {
    try {
      connection ??= await NativeConnection.connect(server);
      for (const options of queues.slice(workers.length)) {
        workers.push(await createOn(connection, config, log, options));
      }
      const { workflowService } = connection;
      readyWhen('serving', () => workers.every((worker) => worker.getState() === 'RUNNING'));
      readyWhen('temporal', () => workflowService.getSystemInfo({}).then(Boolean));
      return workers;
    } catch (error) {
      if (workers.length === 0) {
        await connection?.close();
        connection = undefined;
      }
      await patience.waitOrThrow(error);
    }
  }
}
