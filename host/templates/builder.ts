import { posix } from 'node:path';
import type { BaseRecipe, DockerMeaning, Finish, Stage, StageCall, Step } from '../../domain/templates/build.js';
import { buildLimits } from '../../domain/templates/build.js';
import { CoppiceError, hasType, problemOf } from '../../domain/errors.js';
import { describePlatform } from '../../domain/fleet/machine.js';
import { sealCause } from '../../domain/templates/sealed-cause.js';
import { quotedWords } from '../../domain/shell-words.js';
import { Bases, type GuestSize, prepareSandbox, type Shape } from './bases.js';
import { BuildVms, type GuestWork } from './build-vms.js';
import { BuildKit } from './buildkit.js';
import { prepareForTask, sealRunSettings, unsealRunSettings } from './container.js';
import { applyDockerStep, applySetting, checkInherited, dockerTitleOf } from './docker-steps.js';
import { buildDockerBase, type DockerTemplateParts } from './docker-template.js';
import { Engine, startDocker } from './engine.js';
import { entrypointOf, noRunSettings, type RunSettings } from './image-config.js';
import { checkFreeDisk, type Launch, launch } from './launch.js';
import { StepLog } from './log.js';
import { asRoot } from './shell.js';
import { Stacks } from './stacks.js';
import { StageCache, type StageJob } from './stage-cache.js';
import { applyStep, checkSettings, ensureFolder, type Settings, titleOf } from './steps.js';

export interface BuilderParts extends DockerTemplateParts {
  /** The least that a Dockerfile's steps get. Under Docker too, a container's limits do not bind its build. */
  readonly buildSize: GuestSize;
}

/** The stages of template builds on one host. Each is looked up in the cache first, and so may be repeated. */
export class Builder {
  readonly #vms: BuildVms;
  readonly #cache: StageCache;
  readonly #bases: Bases;
  readonly #engine: Engine;
  readonly #buildKit: BuildKit;
  readonly #stacks: Stacks;

  constructor(private readonly parts: BuilderParts) {
    this.#vms = new BuildVms(parts);
    this.#cache = new StageCache(parts);
    this.#bases = new Bases(parts, this.#vms, this.#cache);
    this.#engine = new Engine(parts, this.#vms, this.#cache, this.#bases);
    this.#buildKit = new BuildKit(parts.keys, this.#vms, this.#cache, this.#bases, this.#engine);
    this.#stacks = new Stacks(parts, this.#vms, this.#cache, this.#bases, this.#engine);
  }

  base(call: StageCall, recipe: BaseRecipe, signal: AbortSignal): Promise<Stage> {
    const { source, fallback, docker } = recipe;
    const shape = this.#shapeOf(recipe);
    return this.#job(call, signal, ['dockerfile', 'stack'].includes(source.kind), async (job) => {
      if (source.kind === 'docker') {
        return buildDockerBase(this.parts, { engine: this.#engine, cache: this.#cache }, job, shape);
      }
      if (source.kind === 'stack') {
        return this.#stacks.build(job, source, shape, { cpuCount: recipe.cpuCount, memoryMb: recipe.memoryMb });
      }
      if (source.kind === 'template') {
        return this.#withRunSettings(await this.#bases.fromTemplate(job, source, shape), docker);
      }
      const stage =
        source.kind === 'dockerfile'
          ? await this.#buildKit.build(job, source, shape)
          : this.#withRunSettings(await this.#bases.fromImage(job, source, shape), docker);
      if (docker?.hasDockerfile) checkInherited(stage);
      const { user, workdir } = stage.defaults;
      return {
        ...stage,
        defaults: { ...stage.defaults, user: user || fallback.user, workdir: workdir || fallback.workdir },
      };
    });
  }

  step(
    call: StageCall,
    from: Stage,
    { type, args: sealed, upload, contentHash }: Step,
    signal: AbortSignal,
  ): Promise<Stage> {
    const { keys, catalog } = this.parts;
    const args = Object.values(keys.unseal(sealed));
    const before = this.#settingsOf(from);
    const isDocker = from.defaults.container !== undefined;
    const inputs = [from.snapshot.snapshotId, before, type, args, contentHash ?? upload?.sha256];
    const title = `[${call.step}] ${(isDocker ? dockerTitleOf : titleOf)(type, args)}`;
    return this.#job(call, signal, true, async (job) => {
      const stage = await this.#cache.get(job, title, inputs, async () => {
        const withoutGuest = isDocker ? applySetting(before, type, args) : undefined;
        if (withoutGuest) return this.#withSettings(from, withoutGuest);
        let after = from;
        const snapshot = await this.#vms.run({ restore: from.snapshot }, from.machine, job, async (shell) => {
          const archive = upload && catalog.uploads.read(upload);
          const apply = isDocker ? applyDockerStep : applyStep;
          const outcome = await apply(shell, before, { type, args, archive });
          after = this.#withSettings(from, outcome.settings);
          return outcome.hasChangedGuest ? 'changed' : 'unchanged';
        });
        return { ...after, snapshot, machine: this.parts.vms.takenHere(after.machine) };
      });
      // These are no part of the step, which a build with others may have made.
      const { container, pullsThroughHost } = from.defaults;
      return { ...stage, launch: from.launch, defaults: { ...stage.defaults, container, pullsThroughHost } };
    });
  }

  finalize(
    call: StageCall,
    from: Stage,
    { launch: asked, minFreeDiskMb, docker }: Finish,
    signal: AbortSignal,
  ): Promise<Stage> {
    if (from.defaults.isStack) return this.#whenDurable(from);
    const { keys } = this.parts;
    const { user, workdir, environment } = this.#settingsOf(from);
    const context = { user, workdir, environment };
    const runSettings = this.#runSettingsOf(from);
    const words = docker?.startsCommands ? [...entrypointOf(runSettings), ...runSettings.cmd] : [];
    const inherited = words.length === 0 ? from.launch : undefined;
    const sealed = asked ?? inherited;
    const given: Launch = sealed ? keys.unseal(sealed) : {};
    const commands = words.length > 0 && !given.start ? { ...given, start: `exec ${quotedWords(words)}` } : given;
    const hasLaunch = Object.keys(commands).length > 0;

    const isTask = docker?.guest === 'container';
    const machine = docker ? { ...from.machine, cpuCount: docker.cpuCount, memoryMb: docker.memoryMb } : from.machine;
    const defaults = { ...from.defaults, container: isTask ? from.defaults.container : undefined };
    const ofDocker = docker && [docker.guest, machine, runSettings, this.#bases.bootInputs];
    const inputs = [from.snapshot.snapshotId, context, commands, minFreeDiskMb, ofDocker];
    return this.#job(call, signal, true, async (job) => {
      const stage = await this.#cache.get(job, '[finalize] Snapshot', inputs, async () => {
        // As a container gets only an image's files, a Dockerfile's guest boots afresh from the disk.
        const origin = docker ? { bootDiskOf: from.snapshot } : { restore: from.snapshot };
        const finish: GuestWork = async (shell) => {
          if (isTask) {
            await prepareForTask(shell);
            await ensureFolder(shell, workdir);
            // With no login profile, which a task may have given things to do.
            await shell.require('start a shell', ['/bin/bash', '-c', 'true'], context);
          } else if (docker) await prepareSandbox(shell, context);
          for (const path of docker ? runSettings.volumes : []) await ensureFolder(shell, posix.resolve('/', path));
          await checkFreeDisk(shell, minFreeDiskMb, job);
          if (!isTask || hasLaunch) await launch(shell, context, commands, job);
          return 'changed';
        };
        const snapshot = await this.#vms.run(origin, machine, job, finish, { ...context, skipsProfile: isTask });
        const sealed = hasLaunch ? keys.seal({ ...commands }) : undefined;
        return { snapshot, machine: this.parts.vms.takenHere(machine), defaults, launch: sealed };
      });
      return this.#whenDurable({ ...stage, beforeLaunch: hasLaunch && !docker ? from.snapshot : undefined });
    });
  }

  /** Brings a finished build's disk to where its own snapshot is, on this host's platform. */
  bootAgain(call: StageCall, built: Stage, signal: AbortSignal): Promise<Stage> {
    const { keys, vms } = this.parts;
    const { snapshot, beforeLaunch, defaults } = built;
    const machine = { ...built.machine, platform: vms.driver.platform };
    const context = this.#settingsOf(built);
    const isTask = defaults.container !== undefined;
    const inputs = ['again', snapshot.snapshotId, this.#bases.bootInputs];
    return this.#job(call, signal, true, async (job) => {
      const stage = await this.#cache.get(
        job,
        `Booting for ${describePlatform(machine.platform)}`,
        inputs,
        async () => {
          const work: GuestWork = async (shell) => {
            if (defaults.isStack) await startDocker(shell);
            else {
              await (isTask ? prepareForTask(shell) : shell.fillRunFolder());
              if (!isTask || built.launch) {
                await launch(shell, context, built.launch ? keys.unseal(built.launch) : {}, job);
              }
            }
            return 'changed';
          };
          const bootDiskOf = beforeLaunch && (await this.#cache.canRestore(beforeLaunch)) ? beforeLaunch : snapshot;
          const first = defaults.isStack ? asRoot() : { ...context, skipsProfile: isTask };
          return { machine, defaults, snapshot: await this.#vms.run({ bootDiskOf }, machine, job, work, first) };
        },
      );
      return this.#whenDurable(stage);
    });
  }

  async #whenDurable(stage: Stage): Promise<Stage> {
    await this.parts.uploader.await({ snapshotId: stage.snapshot.snapshotId, level: 'durable' }, buildLimits.stepMs);
    return stage;
  }

  #shapeOf({ source, docker, cpuCount, memoryMb, minFreeDiskMb }: BaseRecipe): Shape {
    if (!docker && source.kind !== 'stack') return { kind: 'sandbox', cpuCount, memoryMb, minFreeDiskMb };
    const { buildSize } = this.parts;
    const { diskStepMb } = buildLimits;
    return {
      kind: 'container',
      cpuCount: buildSize.cpuCount,
      memoryMb: Math.max(memoryMb, buildSize.memoryMb),
      minFreeDiskMb: diskStepMb * Math.max(1, Math.ceil(minFreeDiskMb / diskStepMb)),
    };
  }

  #runSettingsOf({ defaults }: Stage): RunSettings {
    return { ...noRunSettings, ...unsealRunSettings(this.parts.keys, defaults.container) };
  }

  /** A Dockerfile's ENTRYPOINT also drops the CMD of its image. */
  #withRunSettings(stage: Stage, docker: DockerMeaning | undefined): Stage {
    if (!docker) return stage;
    const { keys } = this.parts;
    const own = unsealRunSettings(keys, docker.runSettings);
    const image = this.#runSettingsOf(stage);
    const volumes = [...image.volumes, ...(own.volumes ?? [])];
    const container = sealRunSettings(keys, { ...image, ...(own.entrypoint && { cmd: [] }), ...own, volumes });
    return { ...stage, defaults: { ...stage.defaults, container } };
  }

  #settingsOf({ defaults: { user, workdir, environment }, buildArguments }: Stage): Settings {
    const { keys } = this.parts;
    const unsealed = buildArguments ? keys.unseal(buildArguments) : {};
    return { user, workdir, environment: keys.unseal(environment), buildArguments: unsealed };
  }

  #withSettings({ snapshot, machine }: Stage, settings: Settings): Stage {
    const { keys } = this.parts;
    const { user, workdir, environment, buildArguments } = settings;
    checkSettings(settings);
    const defaults = { user, workdir, environment: keys.seal(environment) };
    return { snapshot, machine, defaults, buildArguments: keys.seal(buildArguments) };
  }

  async #job(
    call: StageCall,
    cancelled: AbortSignal,
    quotesSteps: boolean,
    work: (job: StageJob) => Promise<Stage>,
  ): Promise<Stage> {
    const log = new StepLog(this.parts.catalog.buildLogs, call);
    const late = new AbortController();
    const timer = setTimeout(() => {
      late.abort(new CoppiceError('BadRequest', `A step may take at most ${buildLimits.stepMs / 60_000} minutes`));
    }, buildLimits.stepMs);
    try {
      return await work({ ...call, log, signal: AbortSignal.any([cancelled, late.signal]) });
    } catch (error) {
      if (!quotesSteps || !hasType(error, 'BadRequest')) throw error;
      throw new CoppiceError('BadRequest', sealCause(this.parts.keys, problemOf(error).message));
    } finally {
      clearTimeout(timer);
      await log.close();
    }
  }
}
