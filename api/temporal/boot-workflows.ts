import { SharedWork } from '../../domain/async.js';
import { CoppiceError, hasType, problemOf } from '../../domain/errors.js';
import { describePlatform } from '../../domain/fleet/machine.js';
import { type Keys, sha256 } from '../../domain/keys.js';
import type { BootRequest } from '../../domain/templates/build.js';
import { openCause } from '../../domain/templates/sealed-cause.js';
import type { Boot } from '../../domain/templates/template.js';
import { controlQueue } from '../../domain/temporal/names.js';
import type { BootWorkflows } from '../../storage/catalog/template-boots.js';
import type { bootTemplate } from '../../workflows/templates/workflow.js';
import type { WorkflowClient } from './workflow-client.js';

const startWaitMs = 5000;
/** Leaves a create the time for its own start, before E2B's clients give up. */
const bootWaitMs = 40_000;

const idOf = ({ buildId, platform }: BootRequest): string =>
  `boot-${buildId}-${sha256(describePlatform(platform)).slice(0, 8)}`;

export function bootsOn(client: WorkflowClient, keys: Keys, timeScale: number): BootWorkflows {
  const starting = new SharedWork<boolean>();

  async function start(request: BootRequest): Promise<void> {
    const options = {
      workflowId: idOf(request),
      taskQueue: controlQueue,
      workflowIdConflictPolicy: 'USE_EXISTING',
    } as const;
    await starting.run(options.workflowId, () =>
      client.start<typeof bootTemplate>(
        'bootTemplate',
        { ...options, args: [{ ...request, timeScale }] },
        startWaitMs * timeScale,
        'read',
      ),
    );
  }

  return {
    start,
    async run(request) {
      await start(request);
      const what = `The template's memory is not for ${describePlatform(request.platform)}`;
      const outcome = await client
        .outcomeOf(idOf(request), undefined, bootWaitMs * timeScale)
        .catch((error: unknown) => {
          if (!hasType(error, 'Unavailable')) throw error;
          throw new CoppiceError('Unavailable', `${what}, and is still being made; try again`);
        });
      if ('result' in outcome) return outcome.result as Boot;
      throw new CoppiceError(
        'VmFailed',
        `${what}, and its disk did not boot there: ${openCause(keys, problemOf(outcome.failure).message)}`,
      );
    },
  };
}
