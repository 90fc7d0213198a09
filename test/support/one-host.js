import { areHostsEmulated, Fleet } from './fleet.js';
import { Local } from './local.js';
import { until } from './wait.js';

/** Answers as `Local` does, by the names that `up` gives its processes. Only its host is in an emulated machine. */
class FleetOfOne extends Fleet {
  get #machine() {
    return this.machines[0];
  }

  pidOf(name) {
    return this.children[name].process.pid;
  }

  async killAndAwaitRestart(name) {
    const [, role] = /^(host|storage)-/.exec(name) ?? [];
    if (!role) {
      await this.children[name].kill();
      return this.start(name);
    }
    const pid = await this.#machine.pidOf(role);
    await this.#machine.signal(pid);
    await until(`${name} is restarted`, async () => ((await this.#machine.pidOf(role)) ?? pid) !== pid);
  }

  crashAt(point) {
    return this.#machine.crashAt(point);
  }

  get pendingCrashes() {
    return this.#machine.pendingCrashes();
  }

  vms() {
    return this.#machine.vms();
  }

  killVmm({ pid }) {
    return this.#machine.signal(pid);
  }
}

/** One host, of whichever driver is under test. Await all that is asked of it. */
export async function startOneHost(variables) {
  if (!areHostsEmulated) return Local.start(variables);
  const fleet = await FleetOfOne.start(variables);
  await fleet.addMachine().catch(async (error) => {
    await fleet.destroy();
    throw error;
  });
  return fleet;
}
