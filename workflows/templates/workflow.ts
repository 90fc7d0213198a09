/**
 * The life of one build of a template. One host runs its base, each step, and its finish, each as an activity that ends
 * in a snapshot. If the host is lost, another takes over from the last snapshot that survived.
 */
import { CancellationScope, isCancellation, sleep } from '@temporalio/workflow';
import type { BuildHostActivities } from '../../activities/build.js';
import { backoffMs } from '../../domain/async.js';
import { CoppiceError, hasType, problemOf } from '../../domain/errors.js';
import type { BootRequest, BuildInput, Stage } from '../../domain/templates/build.js';
import { buildLimits } from '../../domain/templates/limits.js';
import type { Boot } from '../../domain/templates/template.js';
import { buildControl, buildPlacement, onBuildHost } from '../shared/activity-options.js';
import { timeoutOf, toFailure } from '../shared/failures.js';

/** However it ends, its record in the store says so. */
export async function buildTemplate(input: BuildInput): Promise<void> {
  const ref = { templateId: input.templateId, buildId: input.buildId };
  const build = new Build(input);
  try {
    await buildControl.completeBuild(ref, await build.run());
  } catch (error) {
    const message = isCancellation(error) ? 'The build was cancelled' : problemOf(error).message;
    await CancellationScope.nonCancellable(() => buildControl.failBuild(ref, { message, step: build.step }));
    throw isCancellation(error) ? error : toFailure(error);
  }
}

/** Not the recipe's fault, so another attempt may get further. */
const isInterruption = (error: unknown): boolean =>
  timeoutOf(error) !== undefined ||
  hasType(error, 'Unavailable', 'StoreRefused', 'HostFull', 'SnapshotNotHere', 'SnapshotLost', 'VmLost');

/** Boots a finished build's disk on another platform, and keeps the result with the build. */
export async function bootTemplate({
  stage,
  platform,
  timeScale,
  ...build
}: BootRequest & { readonly timeScale: number }): Promise<Boot> {
  const call = { buildId: build.buildId, step: 'finalize', force: false };
  for (let attempt = 1; ; attempt++) {
    try {
      const hostId = await buildPlacement.chooseBuildHost({ memoryMb: stage.machine.memoryMb, platform });
      const { snapshot, machine } = await onBuildHost(hostId, 'Boot', timeScale).bootAgain(call, stage);
      await buildControl.addBoot(build, { snapshot, machine });
      return { snapshot, machine };
    } catch (error) {
      if (isCancellation(error)) throw error;
      if (!isInterruption(error) || attempt === buildLimits.attempts) throw toFailure(error);
      await sleep(backoffMs(attempt, 250, 30_000));
    }
  }
}

class Build {
  /** The step in progress, as E2B names it. */
  step = 'base';

  constructor(private input: BuildInput) {}

  async run(): Promise<Stage> {
    const { buildId, base } = this.input;
    const from = base.source.kind === 'template' ? base.source.stage : undefined;
    // Where the newest snapshot is, since the next attempt had best be there.
    let newest = { hostId: from?.snapshot.hostId, snapshotId: from?.snapshot.snapshotId };
    for (let attempt = 1; ; attempt++) {
      // Only a sandbox's snapshot needs its memory, for what has not reached its disk.
      const needsMemory = base.source.kind === 'template' && base.source.isSandbox;
      const needs = { memoryMb: base.memoryMb, [needsMemory ? 'platform' : 'preferred']: from?.machine.platform };
      const hostId = await buildPlacement.chooseBuildHost({ ...needs, ...newest });
      newest = { hostId, snapshotId: undefined };
      try {
        return await this.#attemptEitherWay(hostId);
      } catch (error) {
        if (isCancellation(error) || !isInterruption(error)) throw error;
        const cause = timeoutOf(error) ? `Host ${hostId} stopped answering` : problemOf(error).message;
        if (attempt === buildLimits.attempts) throw new CoppiceError('Unavailable', `${cause} (attempt ${attempt})`);
        await buildControl.warnInBuildLog(buildId, `${cause}. Carrying on from the last saved step`, this.step);
        await sleep(backoffMs(attempt, 250, 30_000));
      }
    }
  }

  /** With Coppice's own builder and, if the Dockerfile turns out to need it, with BuildKit. */
  async #attemptEitherWay(hostId: string): Promise<Stage> {
    try {
      return await this.#attempt(hostId);
    } catch (error) {
      const { buildId, base, viaBuildKit: source } = this.input;
      if (!source || !hasType(error, 'NeedsBuildKit')) throw error;
      // The error's message names BuildKit.
      await buildControl.warnInBuildLog(buildId, `${problemOf(error).message}. Starting again with it`, this.step);
      this.input = { ...this.input, base: { ...base, source }, steps: [], viaBuildKit: undefined };
      return this.#attempt(hostId);
    }
  }

  /** Always from the top: the cache then finds the last step whose snapshot survived, on whichever host. */
  async #attempt(hostId: string): Promise<Stage> {
    const { team, buildId, base, steps, launch } = this.input;
    const build = { team, buildId };
    let { force } = this.input;
    let stage = await this.#begin('base', hostId, 'FROM').buildBase({ ...build, step: 'base', force }, base);
    for (const [index, next] of steps.entries()) {
      const step = String(index + 1);
      force ||= next.force;
      stage = await this.#begin(step, hostId, `${step}. ${next.type}`).buildStep(
        { ...build, step, force },
        stage,
        next,
      );
    }
    const { docker, cpuCount, memoryMb, minFreeDiskMb } = base;
    const finish = { launch, minFreeDiskMb, docker: docker && { ...docker, cpuCount, memoryMb } };
    return this.#begin('finalize', hostId, 'Finalize').finalizeBuild(
      { ...build, step: 'finalize', force },
      stage,
      finish,
    );
  }

  #begin(step: string, hostId: string, summary: string): BuildHostActivities {
    this.step = step;
    return onBuildHost(hostId, summary, this.input.timeScale);
  }
}
