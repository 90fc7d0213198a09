/**
 * Makes a host's QEMU driver restore nothing, in a fixed time. Everything around it is real: the jail, with `sleep` in
 * it, the network, the storage daemon and the guest link. The base template still boots in the real QEMU.
 */
import { readFileSync } from 'node:fs';
import { setTimeout as sleep } from 'node:timers/promises';
import type { VmmDriver } from '../dist/host/vmm/driver.js';
import { jailCommand, mountInJail, systemFiles } from '../dist/host/vmm/jail.js';
import { startVmm } from '../dist/host/vmm/process.js';
import { QemuDriver } from '../dist/host/vmm/qemu.js';
import { pidOfVm } from '../dist/storage/vm-process.js';
import { StandInAgent } from './stand-in-agent.js';

const restoreMs = 20;

/** By the VM's folder. */
const agents = new Map<string, StandInAgent>();
/** A stand-in's device state is the folder that it was frozen in. */
const stateOf = (folder: string): string => Buffer.from(folder).toString('base64');

const isJailed = (pid?: number): boolean =>
  pid !== undefined && readFileSync(`/proc/${pid}/comm`, 'utf8') === 'sleep\n';

const real: VmmDriver = Object.create(null, Object.getOwnPropertyDescriptors(QemuDriver.prototype)) as VmmDriver;

const standIn: Partial<VmmDriver> & ThisType<VmmDriver> = {
  async prepare({ folder }, confinement) {
    await startVmm(
      folder,
      jailCommand(folder, confinement, [...systemFiles(), ['enter'], ['run', '/usr/bin/sleep', '1d']]),
    );
    while (!isJailed(pidOfVm(folder))) await sleep(1);
  },
  async restore({ folder }, attachment) {
    const frozenIn = Buffer.from(attachment.deviceState, 'base64').toString();
    agents.set(folder, agents.get(frozenIn)?.clone() ?? new StandInAgent());
    await mountInJail(folder, attachment);
    await sleep(restoreMs);
  },
  resume: () => Promise.resolve(),
  connectToAgent(vm, signal) {
    const agent = agents.get(vm.folder);
    return agent ? Promise.resolve(agent.connect()) : real.connectToAgent.call(this, vm, signal);
  },
  freeze(vm) {
    if (!agents.has(vm.folder)) return real.freeze.call(this, vm);
    return Promise.resolve({ deviceState: stateOf(vm.folder), memory: { pid: pidOfVm(vm.folder) ?? 0, spans: [] } });
  },
  thaw: () => Promise.resolve(),
};
Object.assign(QemuDriver.prototype, standIn);
