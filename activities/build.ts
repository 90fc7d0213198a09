import { Context } from '@temporalio/activity';
import type { BaseRecipe, BuildRecord, BuildRef, Finish, LogEntry, Stage, StageCall, Step } from '../domain/build.js';
import { CoppiceError } from '../domain/errors.js';
import { type Host, stateOfHost } from '../domain/fleet.js';
import type { Keys } from '../domain/keys.js';
import { canRestore, describePlatform, type Platform } from '../domain/machine.js';
import { openCause } from '../domain/sealed-cause.js';
import { baseTemplateName } from '../domain/template.js';
import type { Builder } from '../host/templates/builder.js';
import type { Catalog } from '../storage/catalog/catalog.js';
import { asActivities } from './failures.js';

const cancelled = (): AbortSignal => Context.current().cancellationSignal;

/** On a host's queue. Effect of each: the stage is in the cache and on this host's disk. On failure: no VM is left. */
export function createBuildHostActivities(builder: Builder) {
  return asActivities(
    {
      /** Needs: the image within reach, or the template's snapshot here or in the store. */
      buildBase: (call: StageCall, recipe: BaseRecipe) => builder.base(call, recipe, cancelled()),

      /** Needs: the snapshot of `from` here or in the store. A repeat starts again from that snapshot. */
      buildStep: (call: StageCall, from: Stage, step: Step) => builder.step(call, from, step, cancelled()),

      /** Needs the same. Also: the start command runs in the snapshot, which is durable. */
      finalizeBuild: (call: StageCall, from: Stage, asked: Finish) => builder.finalize(call, from, asked, cancelled()),
    },
    'never',
  );
}

export interface HostWish {
  readonly memoryMb: number;
  readonly platform?: Platform;
  /** Where the last snapshot is, which may not be in the store yet. */
  readonly hostId?: string;
}

/** On the control queue. All of it touches only the store, and may be repeated. */
export function createBuildControlActivities({ fleet, templates, builds, buildLogs }: Catalog, keys: Keys) {
  const say = (buildId: string, level: LogEntry['level'], message: string, step?: string) =>
    buildLogs.append(buildId, [{ at: Date.now(), level, message, step }]);
  return asActivities(
    {
      /** Changes nothing. With no platform asked for, that of `base` is preferred, as most hosts can run it. */
      async chooseBuildHost({ memoryMb, platform, hostId }: HostWish): Promise<string> {
        const usual = platform ?? (await templates.find(baseTemplateName))?.builds.at(-1)?.machine.platform;
        const fits = (host: Host): boolean => usual !== undefined && canRestore(host.platform, usual);
        // What a host with a newer kernel builds, the others cannot run.
        const buildsForAll = (host: Host): boolean => usual !== undefined && canRestore(usual, host.platform);
        const able = (await fleet.read()).filter((host) => !platform || fits(host));
        if (able.length > 0 && able.every(({ memory }) => memory.capacityMb < memoryMb)) {
          throw new CoppiceError('BadRequest', `No host has ${memoryMb} MiB of memory`);
        }
        const score = (host: Host): number =>
          16 * Number(fits(host)) +
          8 * Number(host.memory.roomMb >= memoryMb) +
          4 * Number(host.hostId === hostId) +
          2 * Number(buildsForAll(host)) +
          host.memory.roomMb / (1 + host.memory.roomMb + host.memory.promisedMb);
        const [best] = able
          .filter((host) => stateOfHost(host, Date.now()) === 'ready' && host.memory.capacityMb >= memoryMb)
          .sort((a, b) => score(b) - score(a));
        if (best) return best.hostId;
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
      async completeBuild(build: BuildRef, { snapshot, machine, defaults, launch }: Stage): Promise<void> {
        const record = await builds.get(build);
        if (!record || record.status === 'ready') return;
        const { buildId, createdAt } = record;
        await templates.addBuild(record, { buildId, createdAt, snapshot, machine, defaults, launch });
        await say(buildId, 'info', `Built ${record.tags.map((tag) => `${record.name}:${tag}`).join(', ')}`);
        await builds.advance(build, { status: 'ready' });
      },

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
