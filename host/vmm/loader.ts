import { ignore } from '../../domain/async.js';
import type { Machine } from '../../domain/fleet/machine.js';
import { timed } from '../../domain/process/metrics.js';
import type { Egress } from '../../domain/sandbox/network.js';
import type { Networks } from '../network/networks.js';
import type { Learned } from '../network/slot.js';
import type { Standbys } from './standbys.js';
import type { HostedSandbox, LoadedVm, VmRecord, Vms } from './vms.js';

export type { LoadedVm };

export interface LoadRequest {
  readonly snapshotId: string;
  readonly machine: Machine;
  readonly egress: Egress | undefined;
  /** What its parent's DNS has opened. */
  readonly learned?: Learned;
}

export interface Expectation extends Pick<LoadRequest, 'machine' | 'egress'> {
  readonly count: number;
}

export interface LoaderParts {
  readonly vms: Vms;
  readonly networks: Networks;
  readonly standbys: Standbys;
}

/** Starts a VM in a network of its own, in two steps, so that the first can come before anyone knows who gets it. */
export class Loader {
  constructor(private readonly parts: LoaderParts) {}

  /** No guest instruction runs, and there is no record, so a worker that restarts removes it. A failure leaves nothing. */
  async load({ snapshotId, machine, egress, learned }: LoadRequest): Promise<LoadedVm> {
    const { vms, networks, standbys } = this.parts;
    const standby = await standbys.take(machine, egress);
    const slot = standby?.slot ?? (await timed('network', networks.take(egress, learned)));
    // Beside the load, since no packet can come of that.
    const fitting = standby && timed('network', slot.fit(egress, learned));
    fitting?.catch(ignore);
    const loading = standby ? vms.loadInto(standby, snapshotId) : vms.load(snapshotId, slot);
    const loaded = await loading.catch((error: unknown) => {
      slot.close();
      throw error;
    });
    await fitting?.catch(async (error: unknown) => {
      await this.discard(loaded);
      throw error;
    });
    return loaded;
  }

  /** Runs the processors and writes the record. A failure leaves nothing. */
  run(loaded: LoadedVm, hosted: HostedSandbox): Promise<VmRecord> {
    return this.parts.vms.run(loaded, hosted).catch((error: unknown) => {
      loaded.slot.close();
      throw error;
    });
  }

  discard({ vmId, slot }: LoadedVm): Promise<void> {
    slot.close();
    return this.parts.vms.remove(vmId);
  }

  /** A fork of that many is coming. What is started for it and not used goes within seconds. */
  expect({ machine, egress, count }: Expectation): void {
    this.parts.standbys.expect(machine, egress, count);
  }
}
