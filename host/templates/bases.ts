import { mkdirSync, rmSync } from 'node:fs';
import { mkdir, rm } from 'node:fs/promises';
import { join } from 'node:path';
import { Semaphore } from 'async-mutex';
import {
  buildLimits,
  type GuestKind,
  type ImageSource,
  type Stage,
  type TemplateSource,
} from '../../domain/templates/build.js';
import { CoppiceError, hasType, messageOf } from '../../domain/errors.js';
import type { ImageMap } from '../../domain/templates/image-name.js';
import { randomId } from '../../domain/keys.js';
import { canRestore, type Size } from '../../domain/fleet/machine.js';
import { namedPin } from '../../storage/daemon/protocol.js';
import type { BuildVmParts, BuildVms, GuestWork, Origin } from './build-vms.js';
import { prepareForSteps, sealRunSettings } from './container.js';
import type { ImageConfig } from './image-config.js';
import { makeDisk } from './image-disk.js';
import { ImageLayers, type LayerPlan } from './image-layers.js';
import { pulledImage } from './image-layout.js';
import { type BeforeLayers, findImage, type FoundImage } from './image-source.js';
import { guardingDisk, type Workplace } from './programs.js';
import type { FirstCommand } from './rehearsal.js';
import { asRoot, type Shell } from './shell.js';
import type { CacheParts, StageCache, StageJob } from './stage-cache.js';
import { checkSettings, ensureFolder, ensureUser, findUser } from './steps.js';
import { scriptsVersion } from './tools.js';

export interface BaseParts extends BuildVmParts, CacheParts {
  readonly imageMap: ImageMap;
  /** Of the kernel and the agent. */
  readonly guestVersion: string;
}

export type GuestSize = Pick<Size, 'cpuCount' | 'memoryMb'>;

/** The guest in which a build's steps will run. */
export interface Shape extends GuestSize {
  readonly kind: GuestKind;
  readonly minFreeDiskMb: number;
}

export interface Workspace extends Workplace {
  readonly findImage: (source: ImageSource) => Promise<FoundImage>;
}

const hasSize = ({ machine }: Stage, { cpuCount, memoryMb }: GuestSize): boolean =>
  machine.cpuCount === cpuCount && machine.memoryMb === memoryMb;

/** Gives a guest its default user and folder too. */
export async function prepareSandbox(
  shell: Shell,
  { user, workdir }: { user: string; workdir: string },
): Promise<void> {
  await shell.prepare();
  if (user) await ensureUser(shell, user);
  await ensureFolder(shell, workdir, () => findUser(shell, user || 'user'));
}

/** The first stage of a build: a booted image, or a template. */
export class Bases {
  readonly #pulls = new Semaphore(buildLimits.pullsAtOnce);
  readonly #layers: ImageLayers;
  readonly #scratch: string;
  /** Under /run, so that they never reach a disk. */
  readonly #logins: string;

  constructor(
    private readonly parts: BaseParts,
    private readonly vms: BuildVms,
    private readonly cache: StageCache,
  ) {
    this.#layers = new ImageLayers(parts, cache, this.unpacking.bind(this));
    this.#scratch = join(parts.paths.scratch, 'builds');
    this.#logins = join(parts.paths.run, 'logins');
    for (const folder of [this.#scratch, this.#logins]) {
      rmSync(folder, { recursive: true, force: true });
      mkdirSync(folder, { recursive: true, mode: 0o700 });
    }
  }

  /** All that goes into a guest which is booted here, besides its disk and its size. */
  get bootInputs(): unknown[] {
    return [this.parts.vms.driver.platform, this.parts.guestVersion, scriptsVersion()];
  }

  /** Its files and logins are gone when `work` ends. */
  async withWorkspace<Value>({ signal }: StageJob, work: (space: Workspace) => Promise<Value>): Promise<Value> {
    const { keys, catalog, imageMap } = this.parts;
    const id = randomId();
    const place = { folder: join(this.#scratch, id), signal };
    const logins = join(this.#logins, id);
    const imageParts = { keys, imageMap, uploads: catalog.uploads };
    try {
      for (const path of [place.folder, logins]) await mkdir(path);
      return await work({
        ...place,
        findImage: (source) => findImage(imageParts, source, place, join(logins, randomId())),
      });
    } finally {
      for (const path of [logins, place.folder]) await rm(path, { recursive: true, force: true, maxRetries: 3 });
    }
  }

  /** For work that fills the host's disk, of which only a few run at once. */
  unpacking<Value>(place: Workplace, work: (place: Workplace) => Promise<Value>): Promise<Value> {
    return this.#pulls.runExclusive(() => guardingDisk(place, work));
  }

  /** Boots the image in the workplace's layout. */
  async boot(
    job: StageJob,
    place: Workplace,
    config: ImageConfig,
    shape: Shape,
    prepare?: (shell: Shell) => Promise<void>,
  ): Promise<Stage> {
    checkSettings({ ...config, buildArguments: {} });
    job.log.say('Unpacking the image');
    const { file, diskMb } = await this.unpacking(place, (guarded) => makeDisk(guarded, shape.minFreeDiskMb));
    return this.#bootDisk(job, { origin: { bootImage: file }, diskMb }, config, shape, prepare);
  }

  async #bootDisk(
    job: StageJob,
    { origin, diskMb }: { origin: Origin; diskMb: number },
    config: ImageConfig,
    shape: Shape,
    prepare?: (shell: Shell) => Promise<void>,
  ): Promise<Stage> {
    const { keys, vms } = this.parts;
    const { user, workdir, environment, inherited } = config;
    const machine = { cpuCount: shape.cpuCount, memoryMb: shape.memoryMb, diskMb, platform: vms.driver.platform };
    job.log.say('Booting');
    const work: GuestWork = async (shell) => {
      await (prepare ?? (shape.kind === 'container' ? prepareForSteps : prepareSandbox))(shell, config);
      return 'changed';
    };
    const snapshot = await this.vms.run(origin, machine, job, work, firstCommandIn(shape.kind));
    const container = shape.kind === 'container' ? sealRunSettings(keys, config) : undefined;
    return {
      snapshot,
      machine,
      defaults: { user, workdir, environment: keys.seal(environment), container },
      inherited,
    };
  }

  /** An image is unpacked once, whatever the processors and memory of the builds that use it. */
  async fromImage(job: StageJob, source: ImageSource, shape: Shape): Promise<Stage> {
    const stage = await this.withWorkspace(job, async (space) => {
      const image = await space.findImage(source);
      const title = `[base] FROM ${source.kind === 'image' ? source.name : 'the uploaded image'} (${image.digest})`;
      const inputs = [image.digest, shape.kind, shape.minFreeDiskMb, this.bootInputs];
      return this.cache.get(job, title, inputs, () => this.#pullAndBoot(job, space, image, shape));
    });
    return hasSize(stage, shape) ? stage : this.#reboot(job, stage, shape, false);
  }

  async #pullAndBoot(job: StageJob, space: Workplace, image: FoundImage, shape: Shape): Promise<Stage> {
    const pull = (beforeLayers?: BeforeLayers) =>
      this.unpacking(space, (guarded) => image.pull(guarded, `oci:${pulledImage}`, beforeLayers));
    const planned: { plan?: LayerPlan } = {};
    const config = await pull(async (layers) => {
      planned.plan = await this.#layers.plan(job, space, layers, shape.minFreeDiskMb);
    });
    if (shape.kind === 'sandbox' && config.entrypoint.length > 0) {
      job.log.say("The image's ENTRYPOINT is not run; only a start command is", 'warn');
    }
    if (!planned.plan) return this.boot(job, space, config, shape);

    checkSettings({ ...config, buildArguments: {} });
    const top = await this.#layers.unpack(job, space, planned.plan).catch((error: unknown) => {
      if (job.signal.aborted || !hasType(error, 'BadRequest')) throw error;
      job.log.say(`${messageOf(error)}. Trying it whole, which shares no layer with other images`, 'warn');
    });
    for (const name of ['layout', 'root', 'disk']) await rm(join(space.folder, name), { recursive: true, force: true });
    if (!top) return this.boot(job, space, await pull(), shape);
    return this.#bootDisk(job, { origin: { bootDiskOf: top.snapshot }, diskMb: top.machine.diskMb }, config, shape);
  }

  /** Its processes must not run during the steps, so a template that has any is booted afresh. */
  async fromTemplate(job: StageJob, { name, stage, isSandbox }: TemplateSource, shape: Shape): Promise<Stage> {
    job.log.say(`[base] FROM template ${name}`);
    if (!(await this.cache.canRestore(stage.snapshot))) {
      throw new CoppiceError('SnapshotNotHere', `The snapshot of '${name}' is not in the store`);
    }
    if (stage.defaults.isStack) {
      throw new CoppiceError('BadRequest', `'${name}' is a Compose project, on which no template can be built`);
    }
    const isContainer = shape.kind === 'container';
    const isForeign = !canRestore(this.parts.vms.driver.platform, stage.machine.platform);
    const { snapshot, machine } =
      isForeign || isSandbox || isContainer || stage.defaults.container || stage.launch || !hasSize(stage, shape)
        ? await this.#reboot(job, stage, shape, isSandbox)
        : await this.cache.get(job, '[base] Prepare', [stage.snapshot.snapshotId, scriptsVersion()], async () => ({
            ...stage,
            machine: this.parts.vms.takenHere(stage.machine),
            snapshot: await this.vms.run({ restore: stage.snapshot }, stage.machine, job, preparing('sandbox')),
          }));
    const container = isContainer ? (stage.defaults.container ?? this.parts.keys.seal({})) : undefined;
    return { ...stage, snapshot, machine, defaults: { ...stage.defaults, container } };
  }

  #reboot(job: StageJob, from: Stage, { kind, cpuCount, memoryMb }: Shape, needsSync: boolean): Promise<Stage> {
    const { storage, vms } = this.parts;
    const machine = { ...from.machine, cpuCount, memoryMb, platform: vms.driver.platform };
    const inputs = [from.snapshot.snapshotId, machine, kind, this.bootInputs];
    return this.cache.get(job, `[base] Boot with ${cpuCount} vCPU and ${memoryMb} MiB`, inputs, async () => {
      const synced =
        needsSync &&
        (await this.vms.run({ restore: from.snapshot }, from.machine, job, () => Promise.resolve('changed')));
      try {
        const origin = { bootDiskOf: synced || from.snapshot };
        const snapshot = await this.vms.run(origin, machine, job, preparing(kind), firstCommandIn(kind));
        return { ...from, snapshot, machine };
      } finally {
        if (synced) await storage.call('unpin', namedPin(synced.snapshotId));
      }
    });
  }
}

/**
 * Most of a template's working set is in the memory of its boot, which is uploaded long before the build ends. A
 * container boots once more at that end.
 */
const firstCommandIn = (kind: GuestKind): FirstCommand | undefined => (kind === 'sandbox' ? asRoot() : undefined);

const preparing = (kind: GuestKind) => async (shell: Shell) => {
  await (kind === 'container' ? prepareForSteps(shell) : shell.prepare());
  return 'changed' as const;
};
