import { readFileSync } from 'node:fs';
import { StorageClient } from '../../dist/storage/daemon/client.js';

export function isStopped(pid) {
  try {
    return /\) [TZX]/.test(readFileSync(`/proc/${pid}/stat`, 'utf8'));
  } catch {
    return true;
  }
}

async function holdersOf(machine) {
  const storage = await StorageClient.connect(machine.paths.socket, 0);
  return (await storage.call('status').finally(() => storage.close())).holderIds;
}

/** Watches the hosts' processes from outside for a sandbox that runs under two epochs at once. */
export function watchForLiveCopies(machines) {
  const violations = [];
  const look = async () => {
    const running = machines
      .flatMap((machine) => machine.vms().map((vm) => ({ ...vm, machine })))
      .filter((vm) => vm.sandboxId && vm.pid && !isStopped(vm.pid));
    for (const older of running) {
      const newer = running.find((vm) => vm.sandboxId === older.sandboxId && vm.epoch > older.epoch);
      if (!newer) continue;
      // A holder's process is alive, but its guest is not.
      const isHolder = (await holdersOf(older.machine).catch(() => [])).includes(older.vmId);
      const isStillThere = older.machine.vms().some(({ pid }) => pid === older.pid) && !isStopped(older.pid);
      if (!isHolder && isStillThere) {
        violations.push(
          `${older.sandboxId} runs on ${older.hostId} (epoch ${older.epoch}) and ${newer.hostId} (epoch ${newer.epoch})`,
        );
      }
    }
  };
  const timer = setInterval(() => void look().catch(() => {}), 100).unref();
  return () => {
    clearInterval(timer);
    return violations;
  };
}
