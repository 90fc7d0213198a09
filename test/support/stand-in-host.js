import { mkdirSync } from 'node:fs';
import { join } from 'node:path';
import { NativeConnection, Worker } from '@temporalio/worker';
import { asActivities } from '../../dist/activities/failures.js';
import { deferred } from '../../dist/domain/async.js';
import { CoppiceError } from '../../dist/domain/errors.js';
import { hostQueue } from '../../dist/domain/temporal/names.js';
import { Fences } from '../../dist/host/sandboxes/fences.js';
import { Lease } from '../../dist/host/cluster/lease.js';
import { hostWatchOn } from '../../dist/workers/host-watch.js';
import './quiet-temporal.js';
import { sleep } from './wait.js';

export const standInMachine = {
  cpuCount: 1,
  memoryMb: 128,
  diskMb: 1,
  platform: { driver: 'qemu', vmmVersion: 'stand-in', cpu: 'emulated' },
};

/** A host in the test's own process. Its lease, fences and queue are the product's, and its sandboxes are only ids. */
export class StandInHost {
  sandboxes = new Set();
  /** The epoch of every start that reached it. */
  starts = [];
  /** Until when its daemon would let VMs run, on the monotonic clock. */
  mayRunUntilMs = 0;
  /** An activity waits for the function of its name, if a test has put one here. */
  before = {};
  #isStopped = false;
  workerOptions = {};
  /** Once stopped, it does not even answer the calls that it had. */
  diesAtOnce = false;
  isCutOffFromStore = false;

  /** `more` is given the host, and gives activities to add or replace. */
  constructor(plane, hostId, { room = 4, leaseMs = 2000, takesHints = true, more } = {}) {
    Object.assign(this, { plane, hostId, room, leaseMs, takesHints, more, folder: join(plane.folder, hostId) });
    mkdirSync(this.folder, { recursive: true });
    this.fences = new Fences(join(this.folder, 'fences'));
  }

  /** Once stopped, its calls to the store and to Temporal never leave, as if the process had died. */
  cutOffAtStop(target, isCutOff = () => false) {
    const wrap = (value, self) =>
      typeof value === 'function'
        ? (...args) => (this.#isStopped || isCutOff() ? new Promise(() => {}) : value.apply(self, args))
        : this.cutOffAtStop(value, isCutOff);
    return new Proxy(target, { get: (self, name) => wrap(self[name], self) });
  }

  describe() {
    const [capacityMb, usedMb] = [this.room, this.sandboxes.size].map((count) => count * standInMachine.memoryMb);
    return {
      platform: standInMachine.platform,
      sandboxes: this.sandboxes.size,
      cpus: 2,
      snapshotsNotDurable: 0,
      takesHints: this.takesHints,
      memory: { capacityMb, usedMb, promisedMb: usedMb, roomMb: capacityMb - usedMb },
      cache: { usedMb: 0, limitMb: 0, snapshotIds: [] },
    };
  }

  #activities() {
    const activities = {
      ping() {},
      startSandbox: ({ sandboxId, placement: { epoch } }) => {
        this.starts.push(epoch);
        this.fences.check(sandboxId, epoch);
        if (this.sandboxes.has(sandboxId) || this.sandboxes.size < this.room) {
          this.sandboxes.add(sandboxId);
          return;
        }
        this.fences.raise(sandboxId, epoch);
        throw new CoppiceError('HostFull', 'no room');
      },
      captureSandbox: ({ sandboxId, operationId, source }) => {
        if (source === 'pauses') this.sandboxes.delete(sandboxId);
        const snapshot = { snapshotId: operationId, hostId: this.hostId, takenAt: Date.now() };
        return { snapshot, sourceRuns: source !== 'pauses', children: [] };
      },
      inspectSandbox: ({ sandboxId }) => ({ running: this.sandboxes.has(sandboxId), reason: 'it is not here' }),
      removeSandboxes: (sandboxIds) => {
        for (const sandboxId of sandboxIds) {
          this.fences.raise(sandboxId);
          this.sandboxes.delete(sandboxId);
        }
      },
      ...this.more?.(this),
    };
    const hooked = Object.entries(activities).map(([name, activity]) => [
      name,
      async (...args) => {
        await this.before[name]?.(...args);
        const result = await activity(...args);
        return this.#isStopped && this.diesAtOnce ? new Promise(() => {}) : result;
      },
    ]);
    return asActivities(Object.fromEntries(hooked), 'never');
  }

  async start() {
    const { hostId, leaseMs, plane } = this;
    const { COPPICE_TEMPORAL_ADDRESS: address, COPPICE_TEMPORAL_NAMESPACE: namespace } = plane.settings;
    this.connection = plane.sharedConnection ? undefined : await NativeConnection.connect({ address });
    const options = {
      connection: this.connection ?? plane.sharedConnection,
      namespace,
      taskQueue: hostQueue(hostId),
      ...this.workerOptions,
    };
    this.worker = await Worker.create({ ...options, activities: this.#activities(), shutdownForceTime: 1000 });
    this.running = this.worker.run().catch(() => {});
    const revoked = deferred();
    this.lease = new Lease({
      hostId,
      leaseMs,
      renewsByReport: true,
      url: 'http://127.0.0.1:1',
      generationFile: join(this.folder, 'generation'),
      fleet: this.cutOffAtStop(plane.catalog.fleet, () => this.isCutOffFromStore),
      watch: this.cutOffAtStop(hostWatchOn(plane.temporal, hostId, leaseMs)),
      storage: { call: async (_, untilMs) => void (this.mayRunUntilMs = untilMs) },
      log: { warn() {} },
      describe: async () => this.describe(),
      roots: async () => ({ snapshotIds: [], keys: [] }),
      onRevoked: () => {
        void this.stop();
        revoked.resolve();
        throw new Error('The lease was revoked');
      },
    });
    await Promise.race([this.lease.acquire(), revoked.promise]);
    if (this.#isStopped) throw new Error('The lease was revoked');
    await this.lease.report();
    this.lease.announce();
    return this;
  }

  async stop() {
    if (this.#isStopped) return;
    this.#isStopped = true;
    this.worker.shutdown();
    await Promise.race([this.running.then(() => this.connection?.close()), sleep(3000)]);
  }
}
