import { uuid4 } from '@temporalio/workflow';
import { hasType } from '../../domain/errors.js';
import type { Size } from '../../domain/fleet/machine.js';
import type { TemplateTarget } from '../../domain/templates/template.js';
import { retried } from '../shared/activity-options.js';
import { toFailure } from '../shared/failures.js';
import { Hosts } from '../shared/host-calls.js';

export interface BaseInput {
  readonly hostId: string;
  readonly target: TemplateTarget;
  readonly fingerprint: string;
  readonly size: Size;
  readonly timeScale: number;
}

/** Boots the image that set-up made, on the host that asks, and makes that guest the template `base`. */
export async function buildBaseTemplate({ hostId, target, fingerprint, size, timeScale }: BaseInput): Promise<void> {
  const hosts = new Hosts(timeScale);
  const buildId = uuid4();
  const snapshotId = buildId.replaceAll('-', '');
  try {
    const booted = await hosts.call({ hostId }, 'Boot', (host) => host.bootBaseImage({ snapshotId, size }));
    await retried.addBuild(target, { ...booted, buildId, fingerprint });
    await awaitDurable(hosts, hostId, snapshotId);
  } catch (error) {
    throw toFailure(error);
  }
}

/** However slow the store is: giving up would only boot and upload another. */
async function awaitDurable(hosts: Hosts, hostId: string, snapshotId: string): Promise<void> {
  for (;;) {
    try {
      await hosts.call({ hostId }, 'Save', (host) => host.awaitSnapshot({ snapshotId, level: 'durable' }));
      return;
    } catch (error) {
      if (!hasType(error, 'Unavailable')) throw error;
    }
  }
}
