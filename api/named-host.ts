/** A host that a caller has named. */
import { CoppiceError } from '../domain/errors.js';
import type { Host, HostReport } from '../domain/fleet/fleet.js';
import { canRestore, describePlatform, hostIdSchema, type Machine } from '../domain/fleet/machine.js';
import { stateOfHost } from '../domain/fleet/states.js';
import type { Fleet } from '../storage/catalog/fleet.js';

export const notInFleet = (hostId: string) => new CoppiceError('NotFound', `Host ${hostId} is not in the fleet`);

export function requireWellFormed(hostId: string): void {
  if (!hostIdSchema.safeParse(hostId).success) throw notInFleet(hostId);
}

export async function reportOf(fleet: Fleet, hostId: string): Promise<HostReport> {
  requireWellFormed(hostId);
  const report = await fleet.reports.get(hostId);
  if (!report) throw notInFleet(hostId);
  return report;
}

/** Fails unless the host takes sandboxes, and that machine if one is given. */
export async function requireWilling(fleet: Fleet, hostId: string, machine?: Machine): Promise<Host> {
  const host = { ...(await reportOf(fleet, hostId)), ...(await fleet.standing(hostId)) };
  const state = stateOfHost(host, Date.now());
  if (state !== 'ready') throw new CoppiceError('WrongState', `Host ${hostId} is ${state}`);
  if (machine && !canRestore(host.platform, machine.platform)) {
    throw new CoppiceError('WrongState', `Host ${hostId} cannot restore ${describePlatform(machine.platform)}`);
  }
  if (machine && host.memory.roomMb < machine.memoryMb) throw new CoppiceError('NoCapacity', `Host ${hostId} is full`);
  return host;
}
