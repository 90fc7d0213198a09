/** What a collection needs of the hosts. */
import { setTimeout as sleep } from 'node:timers/promises';
import { CoppiceError } from '../../domain/errors.js';
import type { Host } from '../../domain/fleet/fleet.js';
import { stateOfHost } from '../../domain/fleet/states.js';
import { dayMs } from '../../domain/templates/limits.js';
import type { Context } from './context.js';

const forgetLostHostAfterMs = 7 * dayMs;
const looksPerLease = 8;

/** Lost, or stopped after a drain that left it nothing. */
function isGone(host: Host): boolean {
  const state = stateOfHost(host, Date.now());
  return state === 'lost' || (state === 'silent' && host.draining && host.sandboxes + host.snapshotsNotDurable === 0);
}

export async function forgetOldHosts({ catalog: { fleet }, isDryRun }: Context): Promise<void> {
  for (const host of isDryRun ? [] : (await fleet.survey()).hosts) {
    if (isGone(host) && Date.now() - host.reportedAt > forgetLostHostAfterMs) await fleet.forget(host.hostId);
  }
}

/** The second report from now was begun after now, so its roots cover all that the host was doing. */
export async function awaitFreshReports({ catalog: { fleet }, signal }: Context): Promise<void> {
  const before = new Map((await fleet.readOrFail()).map((host) => [host.hostId, host]));
  const leaseMs = Math.max(0, ...[...before.values()].map((host) => host.leaseMs));
  const deadline = Date.now() + 4 * leaseMs;
  const isBehind = (host: Host): boolean =>
    !isGone(host) && host.beat < (before.get(host.hostId)?.beat ?? -Infinity) + 2;
  for (;;) {
    const behind = (await fleet.readOrFail()).find(isBehind);
    if (!behind) return;
    if (Date.now() > deadline) {
      const remedy = `If it is gone for good, run \`coppice hosts remove ${behind.hostId}\``;
      throw new CoppiceError(
        'WrongState',
        `Nothing was deleted: host ${behind.hostId} does not say what it uses. ${remedy}`,
      );
    }
    await sleep(Math.min(leaseMs / looksPerLease, 250 * before.size), undefined, { signal });
  }
}
