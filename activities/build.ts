import { Context } from '@temporalio/activity';
import type {
  BaseRecipe,
  BuildRecord,
  BuildRef,
  Finish,
  LogEntry,
  Stage,
  StageCall,
  Step,
} from '../domain/templates/build.js';
import { CoppiceError } from '../domain/errors.js';
import { stateOfHost } from '../domain/fleet/states.js';
import type { Keys } from '../domain/keys.js';
import { canRestore, describePlatform, type Platform } from '../domain/fleet/machine.js';
import { hostsForBuild, RecentPicks } from '../domain/fleet/placement.js';
import { openCause } from '../domain/templates/sealed-cause.js';
import { baseTemplateName, type Boot } from '../domain/templates/template.js';
import type { RecentLayers } from '../host/sandboxes/recent-layers.js';
import type { Builder } from '../host/templates/builder.js';
import type { Catalog } from '../storage/catalog/catalog.js';
import { readRoot } from '../storage/remote/manifest.js';
import { asActivities } from './failures.js';

const cancelled = (): AbortSignal => Context.current().cancellationSignal;

/** On a host's queue. Effect of each: the stage is in the cache and on this host's disk. On failure: no VM is left. */
export function createBuildHostActivities(builder: Builder, load: { builds: number }, recentLayers: RecentLayers) {
  const counted = async (work: Promise<Stage>): Promise<Stage> => {
    load.builds++;
    const stage = await work.finally(() => load.builds--);
    recentLayers.note(stage.snapshot);
    return stage;
  };
  return asActivities(
    {
      /** Needs: the image within reach, or the template's snapshot here or in the store. */
      buildBase: (call: StageCall, recipe: BaseRecipe) => counted(builder.base(call, recipe, cancelled())),

      /** Needs: the snapshot of `from` here or in the store. A repeat starts again from that snapshot. */
      buildStep: (call: StageCall, from: Stage, step: Step) => counted(builder.step(call, from, step, cancelled())),

      /** Needs the same. Also: the start command runs in the snapshot, which is durable. */
      finalizeBuild: (call: StageCall, from: Stage, asked: Finish) =>
        counted(builder.finalize(call, from, asked, cancelled())),

      /** Needs: a finished build's snapshot in the store. Effect: as of `finalizeBuild`, for this host's platform. */
      bootAgain: (call: StageCall, built: Stage) => counted(builder.bootAgain(call, built, cancelled())),
    },
    'never',
  );
}

export interface BuildHostRequest {
  readonly memoryMb: number;
  readonly platform?: Platform;
  /** Saves a boot, and is not needed. */
  readonly preferred?: Platform;
  /** Where the last snapshot is, which may not be in the store yet. */
  readonly hostId?: string;
  /** That snapshot, where it is known. */
  readonly snapshotId?: string;
}

/** On the control queue. All of it touches only the store, and may be repeated. */
export function createBuildControlActivities({ fleet, templates, builds, buildLogs, store }: Catalog, keys: Keys) {
  const picks = new RecentPicks();
  const say = (buildId: string, level: LogEntry['level'], message: string, step?: string) =>
    buildLogs.append(buildId, [{ at: Date.now(), level, message, step }]);
  return asActivities(
    {
      /** Changes nothing. With no platform asked for, that of `base` is preferred, as most hosts can run it. */
      async chooseBuildHost({ memoryMb, platform, preferred, hostId, snapshotId }: BuildHostRequest): Promise<string> {
        const usual =
          platform ?? preferred ?? (await templates.find(baseTemplateName, undefined))?.builds.at(-1)?.machine.platform;
        const isDurable = snapshotId !== undefined && (await readRoot(store, snapshotId)) !== undefined;
        const able = (await fleet.read()).filter((host) => !platform || canRestore(host.platform, platform));
        if (able.length > 0 && able.every(({ memory }) => memory.capacityMb < memoryMb)) {
          throw new CoppiceError('BadRequest', `No host has ${memoryMb} MiB of memory`);
        }
        const ready = able
          .filter((host) => stateOfHost(host, Date.now()) === 'ready' && host.memory.capacityMb >= memoryMb)
          .map((host) => ({ ...host, builds: (host.builds ?? 0) + picks.notYetReportedBy(host) }));
        const [best] = hostsForBuild(ready, { memoryMb, platform: usual, hostId, isDurable }, Math.random);
        if (best) {
          picks.add(best.hostId, Date.now());
          return best.hostId;
        }
        throw new CoppiceError(
          'NoCapacity',
          `No host is ready${platform ? ` to run ${describePlatform(platform)}` : ''}`,
        );
      },

      /** Effect: the line is in the build's log. */
      async warnInBuildLog(buildId: string, message: string, step: string): Promise<void> {
        await say(buildId, 'warn', message, step);
      },

      /** Effect: the tags name the build and it reads `ready`, unless its template was deleted meanwhile. */
      async completeBuild(
        build: BuildRef,
        { snapshot, machine, defaults, launch, beforeLaunch }: Stage,
      ): Promise<void> {
        const record = await builds.get(build);
        if (!record || record.status === 'ready') return;
        const { buildId, createdAt } = record;
        const made = { snapshot, machine, defaults, launch, beforeLaunch };
        await templates.addBuild(record, { buildId, createdAt, readyAt: Date.now(), ...made });
        await say(buildId, 'info', `Built ${record.tags.map((tag) => `${record.name}:${tag}`).join(', ')}`);
        await builds.advance(build, { status: 'ready' });
      },

      /** Effect: the build has it, unless that was deleted meanwhile. */
      addBoot: ({ templateId, buildId }: BuildRef, boot: Boot) => templates.addBoot(templateId, buildId, boot),

      /** Effect: the build reads `error`, and its log ends with the reason. */
      async failBuild(build: BuildRef, given: NonNullable<BuildRecord['reason']>): Promise<void> {
        const reason = { ...given, message: openCause(keys, given.message) };
        await say(build.buildId, 'error', `Build failed: ${reason.message.split('\n')[0] ?? ''}`, reason.step);
        await builds.advance(build, { status: 'error', reason });
      },
    },
    'by table',
    ['failBuild'],
  );
}

export type BuildHostActivities = ReturnType<typeof createBuildHostActivities>;
export type BuildControlActivities = ReturnType<typeof createBuildControlActivities>;
