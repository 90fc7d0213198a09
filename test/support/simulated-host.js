import { EventEmitter } from 'node:events';
import { ChatTurns } from '../../dist/activities/rl/turns.js';
import { SandboxWorkflows } from '../../dist/api/temporal/sandbox-workflows.js';
import { CoppiceError } from '../../dist/domain/errors.js';
import { Keys } from '../../dist/domain/keys.js';
import { actionOf, nothingRun } from '../../dist/domain/rl/actions.js';
import { Reconciler } from '../../dist/host/cluster/reconciler.js';
import { Fleet } from '../../dist/storage/catalog/fleet.js';
import { emptyMap, pagesPerMb } from '../../dist/storage/page-map.js';
import { encodeManifest, manifestKey } from '../../dist/storage/remote/manifest.js';
import { stepDoneOf } from '../../dist/storage/rl/step-store.js';
import { StandInHost, standInMachine } from './stand-in-host.js';
import { sleep } from './wait.js';

const uploadDelayMs = 1000;
const upkeepEveryMs = 30_000;
const maps = { memory: emptyMap(128 * pagesPerMb), disk: emptyMap(pagesPerMb) };

/**
 * A stand-in that also does what a real host does beside its VMs: it reconciles, reads the other hosts' addresses, and
 * uploads a manifest for each snapshot a second later. Its commands are `print <bytes>`, `sleep <seconds>`, or do nothing.
 */
export class SimulatedHost extends StandInHost {
  diesAtOnce = true;
  workerOptions = {
    maxConcurrentActivityTaskPolls: 1,
    maxConcurrentActivityTaskExecutions: 2000,
    maxHeartbeatThrottleInterval: 1000,
    interceptors: { activity: [(context) => this.#countHeartbeats(context)] },
  };
  heartbeats = 0;
  /** Each command that has been run, in order. */
  commands = [];
  #isOn = true;
  #snapshots = new Map();
  #checkpoints = new Map();

  constructor(plane, hostId, options) {
    super(plane, hostId, { room: 1000, leaseMs: plane.leaseMs, ...options, more: (host) => host.#work() });
  }

  #countHeartbeats(context) {
    const heartbeat = context.heartbeat.bind(context);
    context.heartbeat = (details) => {
      this.heartbeats++;
      heartbeat(details);
    };
    return {};
  }

  #requireVm(sandboxId) {
    if (!this.sandboxes.has(sandboxId)) throw new CoppiceError('VmLost', 'it is not here');
  }

  #capture(snapshotId) {
    const snapshot = { snapshotId, hostId: this.hostId, takenAt: Date.now() };
    const { root } = encodeManifest({ ...snapshot, machine: standInMachine, deviceState: Buffer.of(), ...maps }, {});
    const uploading = sleep(uploadDelayMs).then(async () => {
      if (!this.#isOn) return;
      await this.plane.catalog.store.put(manifestKey(snapshotId), root);
      this.plane.uploaded.add(snapshotId);
    });
    this.#snapshots.set(snapshotId, uploading);
    return snapshot;
  }

  async #step(call) {
    const { sandboxId, placement, path, source, checkpointFor } = call;
    const { rl } = this.plane.catalog;
    this.#requireVm(sandboxId);
    let turn = await rl.steps.find(path, path.length);
    if (!turn) {
      const stored = source.actionId && (await rl.readAction(source.actionId));
      const action = stored ?? source.action ?? actionOf(source.decision ?? { command: 'true' }, path.length);
      const command = action.calls[0]?.command ?? '';
      const [verb, amount] = command.split(' ');
      this.commands.push(command);
      if (verb === 'sleep') await sleep(1000 * amount);
      if (!this.#isOn) await new Promise(() => {});
      const seen = { ...nothingRun, output: 'x'.repeat(verb === 'print' ? Number(amount) : 0) };
      turn = await rl.steps.append(
        path,
        action,
        action.calls.map(() => seen),
      );
      if (stored) await rl.scratch.delete(source.actionId);
    }
    const snapshotId = `${sandboxId}e${placement.epoch}t${path.length + 1}`;
    return { ...stepDoneOf(turn, call), snapshot: checkpointFor && this.#capture(snapshotId) };
  }

  #work() {
    const { catalog, uploaded, settings } = this.plane;
    const turns = new ChatTurns({
      rl: catalog.rl,
      keys: new Keys(settings.COPPICE_SECRET),
      runner: { step: (call) => this.#step(call) },
      sandboxes: { find: (sandboxId) => this.#isOn && this.sandboxes.has(sandboxId) },
      graceMs: 60_000,
    });
    return {
      startSandbox: ({ sandboxId, placement: { epoch }, snapshot: { snapshotId } }) => {
        this.fences.check(sandboxId, epoch);
        const isKnown = snapshotId === 'base' || this.#snapshots.has(snapshotId) || uploaded.has(snapshotId);
        if (!isKnown) throw new CoppiceError('SnapshotNotHere', 'it is not in the store');
        if (this.sandboxes.size >= this.room) throw new CoppiceError('HostFull', 'no room');
        this.sandboxes.add(sandboxId);
      },
      captureSandbox: ({ sandboxId, operationId, source, childIds }) => {
        this.#requireVm(sandboxId);
        if (source === 'pauses') this.sandboxes.delete(sandboxId);
        const snapshot = this.#capture(operationId);
        for (const id of [sandboxId, ...childIds]) this.#checkpoints.set(id, snapshot);
        for (const id of childIds) this.sandboxes.add(id);
        const children = childIds.map((id) => ({ sandboxId: id, outcome: 'running' }));
        return { snapshot, sourceRuns: source !== 'pauses', children };
      },
      inspectSandbox: ({ sandboxId }) => ({
        running: this.sandboxes.has(sandboxId),
        reason: 'it is not here',
        checkpoint: this.#checkpoints.get(sandboxId),
      }),
      awaitSnapshot: async ({ snapshotId, sandboxId, level }) => {
        if (level !== 'durable') return;
        await this.#snapshots.get(snapshotId);
        const own = this.#checkpoints.get(sandboxId);
        if (own?.snapshotId === snapshotId) await catalog.checkpoints.commit(sandboxId, 1, own);
      },
      setSandboxNetwork: ({ sandboxId }) => this.#requireVm(sandboxId),
      setUpTask: () => true,
      runStep: (call) => this.#step(call),
      takeTurns: (call) => turns.take(call),
      stopTurns: (tryId) => turns.stop(tryId) ?? true,
      placeTests: () => ({}),
      runVerifier: () => ({ reward: 1, rewards: { reward: 1 }, error: null }),
    };
  }

  async start() {
    await super.start();
    const { catalog, temporal, timeScale } = this.plane;
    const fleet = this.cutOffAtStop(new Fleet(catalog.store));
    let hostCount = (await fleet.urls()).length;
    this.upkeep = setInterval(async () => (hostCount = (await fleet.urls()).length), upkeepEveryMs * timeScale);
    const sandboxes = Object.assign(new EventEmitter(), {
      all: () => [...this.sandboxes].map((sandboxId) => ({ sandboxId })),
      find: (sandboxId) => this.sandboxes.has(sandboxId),
      mutex: { isBusy: () => false },
      remove: async (sandboxId) => this.sandboxes.delete(sandboxId),
    });
    const workflows = this.cutOffAtStop(new SandboxWorkflows(temporal, timeScale));
    const daemon = { call: async () => ({ pins: {} }) };
    const reconciler = new Reconciler(this.hostId, () => this.lease.generation, sandboxes, daemon, workflows, {
      info() {},
      warn() {},
    });
    if (this.plane.reconciles) void reconciler.keepSweeping(() => hostCount);
    return this;
  }

  stop() {
    this.#isOn = false;
    clearInterval(this.upkeep);
    return super.stop();
  }
}
