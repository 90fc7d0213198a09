import { mapLimited } from '../../domain/async.js';
import type { Config } from '../../domain/process/config.js';
import { CoppiceError, errorTable, hasType, lacksRoom, problemOf } from '../../domain/errors.js';
import { type Keys, randomId } from '../../domain/keys.js';
import type { SnapshotRef } from '../../domain/fleet/machine.js';
import type { AnswerOf, RequestOf, UpdateName } from '../../domain/sandbox/messages.js';
import type { SandboxRecord } from '../../domain/sandbox/sandbox.js';
import { hasEnded } from '../../domain/sandbox/states.js';
import type { Catalog } from '../../storage/catalog/catalog.js';
import { asActivities, mayPass } from '../failures.js';
import { episodeActivities } from './episodes.js';
import { faultActivities } from './faults.js';
import { inspectionActivities } from './inspections.js';
import type { Resolver } from './plans.js';
import { policyActivities } from './policies.js';
import { regradeActivities } from './regrades.js';
import { rolloutActivities } from './rollouts.js';
import { treeActivities } from './trees.js';

/** The other workflows, as seen through a Temporal client. */
export interface RlWorkflows {
  awaitStart(sandboxId: string): Promise<SandboxRecord>;
  update<Name extends UpdateName>(sandboxId: string, name: Name, request: RequestOf<Name>): Promise<AnswerOf<Name>>;
  describe(sandboxId: string): Promise<{ record?: SandboxRecord }>;
  cancel(sandboxId: string): Promise<void>;
  isOpen(workflowId: string): Promise<boolean>;
  query(workflowId: string, name: string): Promise<unknown>;
}

/** Not the whole record, whose network rules and metadata would fill a history. */
const placementAndLoss = ({ status: { placement, recoveries, recoveryCount } }: SandboxRecord) => ({
  placement,
  loss: recoveryCount > 0 ? (recoveries.at(-1)?.reason ?? 'It was rolled back') : undefined,
});

/** What episodes and rollouts run on the control queue. All of it may be repeated. */
export function createRlControlActivities(
  catalog: Catalog,
  workflows: RlWorkflows,
  keys: Keys,
  config: Config,
  templates: Resolver = catalog.templates,
) {
  return asActivities(
    {
      ...episodeActivities(catalog, keys, config, templates),
      ...faultActivities(catalog.rl, (workflowId) => workflows.isOpen(workflowId)),
      ...inspectionActivities(
        catalog,
        keys,
        (workflowId, name) => workflows.query(workflowId, name),
        config,
        templates,
      ),
      ...regradeActivities(catalog.rl),
      ...policyActivities(catalog.rl, keys),
      ...rolloutActivities(catalog.rl),
      ...treeActivities(catalog.rl),

      /** Changes nothing. Fails as the sandbox's start did. */
      async awaitSandbox(sandboxId: string) {
        try {
          return placementAndLoss(await workflows.awaitStart(sandboxId));
        } catch (error) {
          // The workflow's retry policy already makes a lack of room final, and callers go by its type.
          if (!mayPass(error) || lacksRoom(error)) throw error;
          // The rest are tried again, and a sandbox that failed with one would give it for ever.
          const { record } = await workflows.describe(sandboxId);
          if (!record || !hasEnded(record.status.state)) throw error;
          throw new CoppiceError('VmFailed', problemOf(error).message);
        }
      },

      /** Effect: the sandbox runs. */
      wakeSandbox: async (sandboxId: string, timeoutMs: number) =>
        placementAndLoss((await workflows.update(sandboxId, 'connect', { timeoutMs, isFromKeeper: true })).record),

      /** Changes nothing. False if anyone has resumed it since it paused into that snapshot. */
      async isPausedAt(sandboxId: string, snapshotId: string): Promise<boolean> {
        const { status } = (await workflows.describe(sandboxId)).record ?? {};
        return status?.state === 'paused' && status.checkpoint?.snapshotId === snapshotId;
      },

      /** Effect: the rules hold. */
      changeSandboxNetwork: async (sandboxId: string, request: RequestOf<'setNetwork'>) =>
        placementAndLoss((await workflows.update(sandboxId, 'setNetwork', request)).record),

      /** Effect: a snapshot that will be uploaded whatever becomes of the sandbox. One that is paused gives its last. */
      async keepSandbox(
        sandboxId: string,
        update: 'pause' | 'checkpoint',
        requireIdleMs?: number,
      ): Promise<{ snapshot: SnapshotRef; loss?: string }> {
        try {
          const { result, record } = await workflows.update(sandboxId, update, {
            operationId: randomId(),
            wait: 'held',
            keep: true,
            requireIdleMs,
          });
          return { snapshot: result, loss: placementAndLoss(record).loss };
        } catch (error) {
          const record = hasType(error, 'WrongState') ? (await workflows.describe(sandboxId)).record : undefined;
          if (record?.status.state !== 'paused' || !record.status.checkpoint) throw error;
          return { snapshot: record.status.checkpoint, loss: placementAndLoss(record).loss };
        }
      },

      /** Effect: the sandbox has ended, or has been told to and will when it can. */
      async killSandbox(sandboxId: string): Promise<void> {
        await workflows.update(sandboxId, 'kill', undefined).catch(async (error: unknown) => {
          if (errorTable[problemOf(error).type].retryable) throw error;
          // Temporal may have refused the update because others are stuck. It never refuses a cancellation.
          if (!hasType(error, 'SandboxNotFound')) await workflows.cancel(sandboxId);
        });
      },

      /** Changes nothing. */
      async findClosed(workflowIds: readonly string[]): Promise<string[]> {
        const areOpen = await mapLimited(workflowIds, 8, (workflowId) => workflows.isOpen(workflowId));
        return workflowIds.filter((_, at) => !areOpen[at]);
      },
    },
    'by table',
    ['killSandbox', 'giveUpBuild', 'recordRolloutEnd'],
  );
}

export type RlControlActivities = ReturnType<typeof createRlControlActivities>;
