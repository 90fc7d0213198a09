import {
  ActivityFailure,
  CancellationScope,
  isCancellation,
  proxyActivities,
  sleep,
  TimeoutFailure,
} from '@temporalio/workflow';
import type { BuildControlActivities, BuildHostActivities } from '../../activities/build.js';
import { backoffMs } from '../../domain/async.js';
import { buildLimits } from '../../domain/templates/limits.js';
import type { BuildInput, Stage } from '../../domain/templates/build.js';
import { CoppiceError, hasType, problemOf } from '../../domain/errors.js';
import { hostQueue } from '../../domain/temporal/names.js';
import { toFailure } from '../shared/failures.js';

const pickUpMs = 30_000;
const heartbeatMs = 8000;

const patient = {
  startToCloseTimeout: '10 minutes',
  heartbeatTimeout: '10 seconds',
  retry: { initialInterval: '200 ms', maximumInterval: '5 seconds' },
} as const;
const control = proxyActivities<BuildControlActivities>(patient);
const placing = proxyActivities<BuildControlActivities>({ ...patient, scheduleToCloseTimeout: buildLimits.roomWaitMs });

const isSilence = (error: unknown): boolean =>
  error instanceof ActivityFailure && error.cause instanceof TimeoutFailure;

/** Not the recipe's fault, so another attempt may get further. */
const isInterruption = (error: unknown): boolean =>
  isSilence(error) ||
  hasType(error, 'Unavailable', 'StoreRefused', 'HostFull', 'SnapshotNotHere', 'SnapshotLost', 'VmLost');

class Build {
  /** The one in progress, as E2B names it. */
  step = 'base';
  #hostId: string | undefined;

  constructor(private input: BuildInput) {}

  #host(hostId: string, step: string, summary: string): BuildHostActivities {
    const { timeScale } = this.input;
    this.step = step;
    return proxyActivities<BuildHostActivities>({
      taskQueue: hostQueue(hostId),
      summary: `${summary} on ${hostId}`,
      scheduleToStartTimeout: Math.round(pickUpMs * timeScale),
      heartbeatTimeout: Math.round(heartbeatMs * timeScale),
      // The host ends a step that is late, and says so. This is for a host that does not.
      startToCloseTimeout: 2 * buildLimits.stepMs,
      retry: { maximumAttempts: 1 },
    });
  }

  /** Always from the top: the cache then finds the last step whose snapshot survived, on whichever host. */
  async #attempt(hostId: string): Promise<Stage> {
    const { buildId, base, steps, launch } = this.input;
    let { force } = this.input;
    let stage = await this.#host(hostId, 'base', 'FROM').buildBase({ buildId, step: 'base', force }, base);
    for (const [index, next] of steps.entries()) {
      const step = String(index + 1);
      force ||= next.force;
      stage = await this.#host(hostId, step, `${step}. ${next.type}`).buildStep({ buildId, step, force }, stage, next);
    }
    const host = this.#host(hostId, 'finalize', 'Finalize');
    const { docker, cpuCount, memoryMb, minFreeDiskMb } = base;
    return host.finalizeBuild({ buildId, step: 'finalize', force }, stage, {
      launch,
      minFreeDiskMb,
      docker: docker && { ...docker, cpuCount, memoryMb },
    });
  }

  async #attemptEitherWay(hostId: string): Promise<Stage> {
    try {
      return await this.#attempt(hostId);
    } catch (error) {
      const { buildId, base, viaBuildKit: source } = this.input;
      if (!source || !hasType(error, 'NeedsBuildKit')) throw error;
      await control.warnInBuildLog(buildId, `${problemOf(error).message}. Starting again with it`, this.step);
      this.input = { ...this.input, base: { ...base, source }, steps: [], viaBuildKit: undefined };
      return this.#attempt(hostId);
    }
  }

  async run(): Promise<Stage> {
    const { source, memoryMb } = this.input.base;
    const from = source.kind === 'template' ? source.stage : undefined;
    for (let attempt = 1; ; attempt++) {
      const last = this.#hostId === undefined ? from?.snapshot : { hostId: this.#hostId, snapshotId: undefined };
      const wish = { memoryMb, platform: from?.machine.platform, hostId: last?.hostId, snapshotId: last?.snapshotId };
      const hostId = (this.#hostId = await placing.chooseBuildHost(wish));
      try {
        return await this.#attemptEitherWay(hostId);
      } catch (error) {
        if (isCancellation(error) || !isInterruption(error)) throw error;
        const cause = isSilence(error) ? `Host ${hostId} stopped answering` : problemOf(error).message;
        if (attempt === buildLimits.attempts) throw new CoppiceError('Unavailable', `${cause} (attempt ${attempt})`);
        await control.warnInBuildLog(this.input.buildId, `${cause}. Carrying on from the last saved step`, this.step);
        await sleep(backoffMs(attempt, 250, 30_000));
      }
    }
  }
}

/** One build of a template. However it ends, its record in the store says so. */
export async function buildTemplate(input: BuildInput): Promise<void> {
  const ref = { templateId: input.templateId, buildId: input.buildId };
  const build = new Build(input);
  try {
    await control.completeBuild(ref, await build.run());
  } catch (error) {
    const message = isCancellation(error) ? 'The build was cancelled' : problemOf(error).message;
    await CancellationScope.nonCancellable(() => control.failBuild(ref, { message, step: build.step }));
    throw isCancellation(error) ? error : toFailure(error);
  }
}
