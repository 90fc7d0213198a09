/**
 * A rehearsal records a template's working set. It restores the new snapshot in a VM with no network, runs what a first
 * command would, notes which pages of memory and disk that took, and throws the VM away.
 */
import { ignore, within } from '../../domain/async.js';
import { CoppiceError } from '../../domain/errors.js';
import { everywhere } from '../../domain/sandbox/network.js';
import type { StorageClient } from '../../storage/daemon/client.js';
import { defaultPath } from '../guest/conventions.js';
import { Guest } from '../guest/guest.js';
import { loginVariables } from '../guest/login-shell.js';
import type { Networks } from '../network/networks.js';
import type { Site } from '../network/site.js';
import type { Slot } from '../network/slot.js';
import { mappedPages } from '../snapshots/working-sets.js';
import { findMemory } from '../vmm/memory-layout.js';
import type { Vms } from '../vmm/vms.js';

export interface RehearsalParts {
  readonly vms: Vms;
  readonly networks: Networks;
  readonly storage: StorageClient;
  readonly site: Site;
  readonly guestWaitMs: number;
}

/** How a sandbox of the template will run its first command. */
export interface FirstCommand {
  readonly user: string;
  readonly environment: Readonly<Record<string, string>>;
  /** A task's shell reads no login profile. */
  readonly skipsProfile?: boolean;
}

async function runFirstCommand(guest: Guest, { user, environment, skipsProfile }: FirstCommand): Promise<void> {
  await guest.ready;
  const args = [...(skipsProfile ? [] : ['-l']), '-c', 'true'];
  const launch = { cmd: '/bin/bash', args, envs: {}, directory: '', stdin: false, timeoutMs: 0, user };
  const { command } = await guest.commands.start(
    { ...launch, environment: { PATH: defaultPath, ...loginVariables(launch.cmd, args), ...environment } },
    ignore,
  );
  await command.exit;
}

async function observe(
  { vms, storage, site, guestWaitMs }: RehearsalParts,
  vmId: string,
  slot: Slot,
  snapshotId: string,
  first: FirstCommand,
): Promise<void> {
  const guest = new Guest('rehearsal', (files) => site.equipSandbox(files));
  try {
    const attachment = await storage.call('attach', vmId, snapshotId);
    await storage.call('observe', vmId, snapshotId);
    await vms.start(vmId, slot, attachment);
    const exited = new CoppiceError('VmFailed', 'The guest stopped during its rehearsal');
    guest.attach(vms.linkTarget(vmId, attachment.machine, () => guest.close(exited)));
    const environment = { ...site.variables, ...first.environment };
    await within(guestWaitMs, 'The first command', runFirstCommand(guest, { ...first, environment }));
    const memory = await findMemory(vms.handle(vmId, attachment.machine).folder);
    if (!memory) throw new Error('The VMM has no memory file');
    await storage.call('recordWorkingSet', vmId, snapshotId, await mappedPages(memory.pid, memory.spans));
  } finally {
    guest.close(new Error('The rehearsal is over'));
  }
}

/** Call before the snapshot is uploaded, so that the set's pages are packed together. On failure: it is as it was. */
export async function rehearse(parts: RehearsalParts, snapshotId: string, first: FirstCommand): Promise<void> {
  const { vms, networks, storage } = parts;
  if (!storage.knowsWorkingSets) return;
  const slot = await networks.take({ allowOut: [], denyOut: [everywhere] });
  try {
    await vms.create(async (vmId) => {
      await observe(parts, vmId, slot, snapshotId, first);
      await vms.remove(vmId);
    });
  } finally {
    slot.close();
  }
}
