/** With COPPICE_DRAIN_SECONDS, a host that is asked to stop first moves its sandboxes to other hosts. */
import { existsSync, rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { within } from '../domain/async.js';
import { type Config, required } from '../domain/process/config.js';
import { messageOf } from '../domain/errors.js';
import { controlQueue } from '../domain/temporal/names.js';
import { Catalog } from '../storage/catalog/catalog.js';
import { openStore } from '../storage/stores/open-store.js';
import { createTemporalClient } from '../workers/temporal-client.js';
import type { drainHost } from '../workflows/index.js';

/** Tells this drain from an operator's, which a restart must not undo. */
const markerOf = (config: Config): string => join(config.dataDir, 'drained-at-stop');

export async function drainBeforeStop(config: Config): Promise<void> {
  if (config.drainSeconds === 0) return;
  const hostId = required(config, 'hostId');
  const drain = async (): Promise<void> => {
    const { fleet } = new Catalog(await openStore(config));
    if (!(await fleet.standing(hostId)).draining) writeFileSync(markerOf(config), '', { flush: true });
    const { moved, stuck } = await createTemporalClient(config).workflow.execute<typeof drainHost>('drainHost', {
      workflowId: `drain-${hostId}`,
      taskQueue: controlQueue,
      args: [hostId],
      workflowIdConflictPolicy: 'USE_EXISTING',
      // Or it would go on to drain this host after its next start.
      workflowExecutionTimeout: 1000 * config.drainSeconds,
    });
    console.error(`Moved ${moved} sandbox(es); ${stuck.length} could not be moved.`);
  };
  console.error(`Draining for up to ${config.drainSeconds} s.`);
  await within(1000 * config.drainSeconds, 'Draining', drain()).catch((error: unknown) =>
    console.error(messageOf(error)),
  );
}

export async function undoDrainAtStop(config: Config): Promise<void> {
  if (!existsSync(markerOf(config))) return;
  await new Catalog(await openStore(config)).fleet.decide(required(config, 'hostId'), { draining: false });
  rmSync(markerOf(config));
}
