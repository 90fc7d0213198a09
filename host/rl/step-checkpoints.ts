import { statfsSync } from 'node:fs';
import { ignore, within } from '../../domain/async.js';
import { messageOf, problemOf } from '../../domain/errors.js';
import type { SnapshotRef } from '../../domain/fleet/machine.js';
import type { Logger } from '../../domain/process/log.js';
import { counter } from '../../domain/process/metrics.js';
import { rlLimits } from '../../domain/rl/limits.js';
import type { StepCall } from '../../domain/rl/messages.js';
import type { Placed } from '../../domain/sandbox/host-calls.js';
import type { StorageClient } from '../../storage/daemon/client.js';
import type { HostPaths } from '../../storage/host-paths.js';
import { type StepPin, stepPinOf } from '../../storage/rl/step-pins.js';
import { privateMbOf } from '../memory-use.js';
import type { LiveSandbox } from '../sandboxes/live-sandbox.js';
import type { Sandboxes } from '../sandboxes/sandboxes.js';
import type { Captures } from '../snapshots/captures.js';
import type { Vms } from '../vmm/vms.js';
import type { StepUploader } from './step-uploader.js';

const skipped = counter('step_checkpoints_skipped_total', 'Steps whose checkpoint was due and not taken', 'cause');

export interface StepCheckpointsParts {
  readonly hostId: string;
  readonly paths: HostPaths;
  readonly sandboxes: Sandboxes;
  readonly vms: Vms;
  readonly captures: Captures;
  readonly storage: StorageClient;
  readonly stepUploader: StepUploader;
  readonly log: Logger;
  readonly guestWaitMs: number;
}

/**
 * Takes a checkpoint within a step's own activity, so that it costs no call to Temporal or to the store. The step is
 * answered at the capture's hand-over, and the guest comes back while that answer travels.
 */
export class StepCheckpoints {
  /** The index of the latest step that was asked of each. */
  readonly #latestStep = new WeakMap<LiveSandbox, number>();
  readonly #comingBack = new WeakMap<LiveSandbox, Promise<unknown>>();

  constructor(private readonly parts: StepCheckpointsParts) {}

  /** Call before a step's commands, whose time is the agent's. Waits until the last checkpoint is out of their way. */
  async beforeStep(sandbox: LiveSandbox, index: number): Promise<void> {
    this.#latestStep.set(sandbox, Math.max(index, this.#latestStep.get(sandbox) ?? 0));
    await this.#comingBack.get(sandbox);
  }

  /** Never fails: the step stands without its checkpoint. A repeat gives the same one. */
  async afterStep(call: Placed & Pick<StepCall, 'path'>, episodeId: string): Promise<SnapshotRef | undefined> {
    const { hostId, storage, log } = this.parts;
    const pin = stepPinOf(episodeId, call, call.path.length + 1);
    const { sandboxId, snapshotId, step } = pin;
    try {
      const taken = await storage.call('describe', snapshotId);
      if (taken) return { snapshotId, hostId, takenAt: taken.takenAt };
      const obstacle = this.#obstacleTo(pin);
      if (!obstacle) return await this.#capture(call, pin);
      skipped.inc({ cause: obstacle });
    } catch (error) {
      skipped.inc({ cause: problemOf(error).type });
      log.warn({ cause: messageOf(error), sandboxId, step }, 'cannot take a checkpoint after a step');
    }
    return undefined;
  }

  #obstacleTo({ sandboxId, step }: StepPin): string | undefined {
    const { sandboxes, stepUploader, vms, paths } = this.parts;
    const sandbox = sandboxes.find(sandboxId);
    if (!sandbox) return 'VmLost';
    // A late repeat would capture what the next step has done.
    if ((this.#latestStep.get(sandbox) ?? 0) >= step) return 'Overtaken';
    if (!stepUploader.hasRoomFor(sandboxId)) return 'Backlog';
    // The last of the disk is for what guests write, and for captures that somebody has asked for.
    const { bavail, bsize } = statfsSync(paths.layers);
    const mostBytes = privateMbOf(vms.pidOf(sandbox.vm.vmId)) * 2 ** 20;
    return bavail * bsize - mostBytes < rlLimits.stepCheckpointSpareBytes ? 'NoDiskSpace' : undefined;
  }

  async #capture({ sandboxId, placement }: Placed, { name, snapshotId, step }: StepPin): Promise<SnapshotRef> {
    try {
      const { snapshot } = await this.parts.captures.run({
        sandboxId,
        placement,
        operationId: snapshotId,
        sequence: step,
        stepPin: name,
        source: 'runs on',
        childIds: [],
        named: false,
      });
      return snapshot;
    } finally {
      this.#watchComeBack(sandboxId);
    }
  }

  /** A guest that stays silent is left to the next step, which knows what to make of that. */
  #watchComeBack(sandboxId: string): void {
    const { sandboxes, guestWaitMs } = this.parts;
    const sandbox = sandboxes.find(sandboxId);
    if (!sandbox) return;
    this.#comingBack.set(sandbox, within(guestWaitMs, 'Waking', sandbox.guest.files.stat('/')).catch(ignore));
  }
}
