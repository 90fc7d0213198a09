import { execFile } from 'node:child_process';
import { rm, stat } from 'node:fs/promises';
import { join } from 'node:path';
import { promisify } from 'node:util';
import { within } from '../../domain/async.js';
import { CoppiceError } from '../../domain/errors.js';
import type { Logger } from '../../domain/process/log.js';
import type { BootCall } from '../../domain/sandbox/host-calls.js';
import type { Machine, SnapshotRef } from '../../domain/fleet/machine.js';
import type { HostPaths } from '../../storage/host-paths.js';
import { defaultPath } from '../guest/conventions.js';
import { Guest } from '../guest/guest.js';
import { captureTemplateVm } from '../snapshots/capture-vm.js';
import { type RehearsalParts, rehearse } from './rehearsal.js';

export interface BootParts extends RehearsalParts {
  readonly hostId: string;
  readonly paths: HostPaths;
  readonly log: Logger;
}

const baseContext = { user: 'user', environment: { PATH: defaultPath } };

/** What a first command needs is then already in the guest's memory, and no clone reads it from disk. */
async function warmUp(guest: Guest): Promise<void> {
  const { command } = await guest.commands.start(
    {
      cmd: '/bin/bash',
      args: ['-l', '-c', 'python3 -c 1; ls; cat /dev/null; sync'],
      envs: {},
      ...baseContext,
      directory: '',
      stdin: false,
      timeoutMs: 0,
    },
    () => undefined,
  );
  await command.exit;
}

async function bootAndCapture(
  parts: BootParts,
  vmId: string,
  image: string,
  machine: Machine,
  snapshotId: string,
): Promise<number> {
  const { vms, networks, storage, paths, guestWaitMs } = parts;
  const copy = join(paths.scratch, `${vmId}.disk`);
  const guest = new Guest('template');
  const slot = await networks.take();
  try {
    await promisify(execFile)('cp', ['--sparse=always', '--reflink=auto', image, copy]);
    await vms.boot(vmId, machine, slot, await storage.call('attachImage', vmId, copy));
    const onExit = (): void => guest.close(new CoppiceError('VmFailed', 'The guest stopped while booting'));
    guest.attach(vms.linkTarget(vmId, machine, onExit));
    const warming = guest.ready.then(() => warmUp(guest));
    await within(4 * guestWaitMs, 'Booting', warming);
    return await captureTemplateVm(parts, { vmId, machine, guest }, snapshotId);
  } finally {
    guest.close(new Error('The boot is over'));
    slot.close();
    await rm(copy, { force: true });
  }
}

/** Boots a disk image, and captures it as a snapshot that is kept until it is durable. May be repeated. */
export async function bootImage(
  parts: BootParts,
  { image }: { readonly image: string },
  { snapshotId, size }: BootCall,
): Promise<{ snapshot: SnapshotRef; machine: Machine }> {
  const { hostId, vms, storage } = parts;
  const machine = { ...size, diskMb: (await stat(image)).size / 2 ** 20, platform: vms.driver.platform };
  let takenAt = (await storage.call('describe', snapshotId))?.takenAt;
  if (takenAt === undefined) {
    takenAt = await vms.create((vmId) => bootAndCapture(parts, vmId, image, machine, snapshotId));
    await rehearse(parts, snapshotId, baseContext).catch((err: unknown) => {
      parts.log.warn({ err, snapshotId }, 'cannot record a working set');
    });
  }
  return { snapshot: { snapshotId, hostId, takenAt }, machine };
}
