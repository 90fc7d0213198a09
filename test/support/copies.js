import { readdirSync, readFileSync } from 'node:fs';
import { statOf } from '../../dist/domain/process/stat.js';
import { sleep, timeScale } from './wait.js';

const sigkillBit = 1n << 8n;

/** Gives nothing if the process or thread has gone. */
function unlessGone(read) {
  try {
    return read();
  } catch (error) {
    if (!['ENOENT', 'ESRCH'].includes(error.code)) throw error;
  }
}

/** A letter for each thread, as `ps` has them. Nothing for a process that has been killed, however slowly it exits. */
function threadStatesOf(pid) {
  const status = unlessGone(() => readFileSync(`/proc/${pid}/status`, 'utf8'));
  if (!status || BigInt(`0x${/^ShdPnd:\s+(\w+)/m.exec(status)[1]}`) & sigkillBit) return '';
  const threads = unlessGone(() => readdirSync(`/proc/${pid}/task`)) ?? [];
  return threads.map((thread) => unlessGone(() => statOf(`${pid}/task/${thread}`)[0])).join('');
}

/** Once one thread has stopped, no other returns from the kernel. */
export const isStopped = (pid) => /T|^[ZX]*$/.test(threadStatesOf(pid));

/** Watches the hosts' processes from outside for a sandbox that runs under two epochs at once. */
export function watchForLiveCopies(machines) {
  const violations = [];
  const look = async () => {
    const liveOn = async (machine) => (await machine.liveVms()).map((vm) => ({ ...vm, machine }));
    const running = (await Promise.all(machines.map(liveOn))).flat();
    for (const older of running) {
      const newer = running.find((vm) => vm.sandboxId === older.sandboxId && vm.epoch > older.epoch);
      if (!newer) continue;
      // A holder's process is alive, but its guest is not.
      const isHolder = (await older.machine.holderIds().catch(() => [])).includes(older.vmId);
      if (!isHolder && (await older.machine.liveVms()).some(({ pid }) => pid === older.pid)) {
        violations.push(
          `${older.sandboxId} runs on ${older.hostId} (epoch ${older.epoch}) and ${newer.hostId} (epoch ${newer.epoch})` +
            ` at ${new Date().toISOString()}`,
        );
      }
    }
  };
  let isWatching = true;
  void (async () => {
    for (; isWatching; await sleep(100 * timeScale, undefined, { ref: false })) {
      await look().catch((error) => violations.push(`Cannot look: ${error.stack}`));
    }
  })();
  return () => {
    isWatching = false;
    return violations;
  };
}
