import { SharedWork } from '../domain/async.js';
import type { AwaitCall, BootCall, CaptureCall, NetworkCall, Placed, StartCall } from '../domain/sandbox/host-calls.js';
import type { Keys } from '../domain/keys.js';
import type { Machine, SnapshotRef } from '../domain/fleet/machine.js';
import type { PauseRequest } from '../domain/sandbox/sandbox.js';
import type { Captures } from '../host/snapshots/captures.js';
import type { Uploader } from '../host/snapshots/uploader.js';
import type { RecentLayers } from '../host/sandboxes/recent-layers.js';
import type { Sandboxes } from '../host/sandboxes/sandboxes.js';
import type { Starter } from '../host/sandboxes/starter.js';
import { namedPin } from '../storage/daemon/protocol.js';
import { asActivities } from './failures.js';

interface Booted {
  readonly snapshot: SnapshotRef;
  readonly machine: Machine;
}

export interface HostActivityParts {
  readonly sandboxes: Sandboxes;
  readonly starter: Starter;
  readonly recentLayers: RecentLayers;
  readonly captures: Captures;
  readonly uploader: Uploader;
  readonly keys: Keys;
  readonly bootBase: (call: BootCall) => Promise<Booted>;
  readonly saveWaitMs: number;
}

/** What runs on one host's queue. A repeat of any call joins the first, or returns its result. */
export function createHostActivities({
  sandboxes,
  starter,
  recentLayers,
  captures,
  uploader,
  keys,
  bootBase,
  saveWaitMs,
}: HostActivityParts) {
  const boots = new SharedWork<Booted>();
  return asActivities(
    {
      /** Needs: the snapshot here or in the store. Effect: the guest runs, freshened. On failure: no VM. */
      async startSandbox(call: StartCall) {
        await starter.start(call);
        recentLayers.note(call.snapshot);
      },

      /**
       * Needs: that epoch running here. Effect: one snapshot, held; the source running on, about to, or paused; each child
       * running, spilled or failed. On failure: no snapshot, and the source runs on unless the error is VmLost.
       */
      captureSandbox: ({ requireIdleMs, ...call }: CaptureCall & Pick<PauseRequest, 'requireIdleMs'>) =>
        requireIdleMs ? sandboxes.ifIdle(call.sandboxId, requireIdleMs, () => captures.run(call)) : captures.run(call),

      /** Needs: that epoch running here. Effect: the rules hold, for open connections too. On failure: the old ones. */
      setSandboxNetwork: (call: NetworkCall) => sandboxes.setNetwork(call),

      /** Needs nothing. Effect: no VM and no checkpoint of these here, now or later. */
      async removeSandboxes(sandboxIds: readonly string[]) {
        await Promise.all(sandboxIds.map((sandboxId) => sandboxes.remove(sandboxId)));
      },

      /** Needs nothing. Effect: if the epoch is not running, it never will. */
      inspectSandbox: (call: Placed) => sandboxes.inspect(call),

      /** Needs: the snapshot here or in the store. Effect: it has reached the level. On failure: saving goes on. */
      awaitSnapshot: (call: AwaitCall) => uploader.await(call, saveWaitMs),

      /** Needs: the guest files that set-up makes. Effect: a snapshot of a booted guest. On failure: nothing left. */
      async bootBaseImage(call: BootCall) {
        const booted = await boots.run(call.snapshotId, () => bootBase(call));
        uploader.pinned(namedPin(call.snapshotId));
        return { ...booted, defaults: { user: 'user', workdir: '', environment: keys.seal({}) } };
      },

      /** Shows that the host is alive. */
      ping: () => Promise.resolve(),
    },
    'never',
  );
}

export type HostActivities = ReturnType<typeof createHostActivities>;
