import { continueAsNew, isCancellation, log, sleep, uuid4 } from '@temporalio/workflow';
import { hasType, problemOf } from '../../domain/errors.js';
import type { Size } from '../../domain/fleet/machine.js';
import type { TemplateTarget } from '../../domain/templates/template.js';
import { eventually, withinMs } from '../shared/activity-options.js';
import { events } from '../shared/events.js';
import { toFailure } from '../shared/failures.js';
import { Hosts } from '../shared/host-calls.js';

export interface BaseInput {
  readonly hostId: string;
  readonly target: TemplateTarget;
  readonly fingerprint: string;
  readonly size: Size;
  readonly timeScale: number;
}

export async function buildBaseTemplate({ hostId, target, fingerprint, size, timeScale }: BaseInput): Promise<void> {
  const hosts = new Hosts(timeScale);
  const buildId = uuid4();
  const snapshotId = buildId.replaceAll('-', '');
  try {
    const booted = await hosts.call({ hostId }, 'Boot', (host) => host.bootBaseImage({ snapshotId, size }));
    await eventually.addBuild(target, { ...booted, buildId, fingerprint });
    // However slow the store is: giving up would only boot and upload another.
    for (let isSaved = false; !isSaved;) {
      const saving = hosts.call({ hostId }, 'Save', (host) => host.awaitSnapshot({ snapshotId, level: 'durable' }));
      isSaved = await saving.then(
        () => true,
        (error: unknown) => (hasType(error, 'Unavailable') ? false : Promise.reject(toFailure(error))),
      );
    }
  } catch (error) {
    throw toFailure(error);
  }
}

const markAndSweepMs = 6 * 3600_000;
const longestGraceMs = 24 * 3600_000;

export function collectGarbage(graceMs: number): Promise<{ objects: number; bytes: number }> {
  return withinMs(graceMs + markAndSweepMs).collectGarbage(graceMs);
}

/** The grace is the worker's own setting. `graceMs` is only for a worker of an earlier release, which has none. */
export async function collectGarbageHourly(graceMs: number): Promise<never> {
  await sleep('1 hour');
  await withinMs(longestGraceMs + markAndSweepMs)
    .collectGarbage(graceMs, 'as set')
    .catch((error: unknown) => {
      if (isCancellation(error)) throw error;
      log.warn('garbage collection failed', { ...problemOf(error) });
      events.retry('hourlyCollection', problemOf(error).type);
    });
  return continueAsNew<typeof collectGarbageHourly>(graceMs);
}
