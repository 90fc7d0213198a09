import { execFile } from 'node:child_process';
import { rm, stat } from 'node:fs/promises';
import { join } from 'node:path';
import { promisify } from 'node:util';
import { within } from '../../domain/async.js';
import { CoppiceError } from '../../domain/errors.js';
import type { BootCall } from '../../domain/sandbox/host-calls.js';
import type { Machine, SnapshotRef } from '../../domain/fleet/machine.js';
import type { StorageClient } from '../../storage/daemon/client.js';
import { namedPin } from '../../storage/daemon/protocol.js';
import type { HostPaths } from '../../storage/host-paths.js';
import { Guest } from '../guest/guest.js';
import type { Networks } from '../network/networks.js';
import type { Vms } from '../vmm/vms.js';

export interface BootParts {
  readonly hostId: string;
  readonly vms: Vms;
  readonly networks: Networks;
  readonly storage: StorageClient;
  readonly paths: HostPaths;
  readonly guestWaitMs: number;
}

/** What a first command needs is then already in the guest's memory, and no clone reads it from disk. */
async function warmUp(guest: Guest): Promise<void> {
  const { command } = await guest.commands.start(
    {
      cmd: '/bin/bash',
      args: ['-l', '-c', 'python3 -c 1; ls; cat /dev/null; sync'],
      envs: {},
      environment: { PATH: '/usr/bin:/bin' },
      user: 'user',
      directory: '',
      stdin: false,
      timeoutMs: 0,
    },
    () => undefined,
  );
  await command.exit;
}

/** Boots a disk image, and captures it as a snapshot that is kept until it is durable. */
export async function bootImage(
  { hostId, vms, networks, storage, paths, guestWaitMs }: BootParts,
  files: { readonly image: string },
  { snapshotId, size }: BootCall,
): Promise<{ snapshot: SnapshotRef; machine: Machine }> {
  const machine = { ...size, diskMb: (await stat(files.image)).size / 2 ** 20, platform: vms.driver.platform };
  const takenAt =
    (await storage.call('describe', snapshotId))?.takenAt ??
    (await vms.create(async (vmId) => {
      const copy = join(paths.scratch, `${vmId}.disk`);
      const guest = new Guest('template');
      const slot = await networks.take();
      try {
        await promisify(execFile)('cp', ['--sparse=always', '--reflink=auto', files.image, copy]);
        const handle = vms.handle(vmId, machine);
        await vms.boot(vmId, machine, slot, await storage.call('attachImage', vmId, copy));
        guest.attach(
          vms.linkTarget(vmId, machine, () => {
            guest.close(new CoppiceError('VmFailed', 'The guest stopped while booting'));
          }),
        );
        await within(
          4 * guestWaitMs,
          'Booting',
          guest.ready.then(() => warmUp(guest)),
        );
        guest.detach();
        const frozen = await vms.driver.freeze(handle);
        const pin = { snapshotId, takenAt: Date.now(), publish: true };
        const pins = { [namedPin(snapshotId)]: pin };
        await storage.call('capture', { ...frozen, vmId, snapshotId, takenAt: pin.takenAt, machine, pins });
        return pin.takenAt;
      } finally {
        guest.close(new Error('The boot is over'));
        slot.close();
        await rm(copy, { force: true });
      }
    }));
  return { snapshot: { snapshotId, hostId, takenAt }, machine };
}
