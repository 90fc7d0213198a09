import { createReadStream, readdirSync, readFileSync } from 'node:fs';
import { rm } from 'node:fs/promises';
import { basename, join } from 'node:path';
import { ignore } from '../../domain/async.js';
import { buildLimits, type DockerfileSource, type Stage, type TemplateSource } from '../../domain/templates/build.js';
import { CoppiceError, messageOf } from '../../domain/errors.js';
import { sha256 } from '../../domain/keys.js';
import { hiddenFolder, root } from '../guest/conventions.js';
import { siteFolder } from '../network/site.js';
import type { BaseParts, Bases, Shape, Workspace } from './bases.js';
import type { BuildVms } from './build-vms.js';
import { unsealRunSettings, withBusybox, writeNetworkFiles } from './container.js';
import { type ImageConfig, noRunSettings, readImageConfig, writeImageConfig } from './image-config.js';
import { pulledImage, writeLayout } from './image-layout.js';
import { copyImage, type FoundImage } from './image-source.js';
import { guardingDisk, type Workplace } from './programs.js';
import { asRoot, type Shell } from './shell.js';
import type { StageCache, StageJob } from './stage-cache.js';
import { asTar } from './steps.js';
import { readScript } from './tools.js';

export interface BuildKitParts extends BaseParts {
  readonly buildKitFiles: {
    readonly version: string;
    /** Gives a tar archive of a system that has Docker. */
    readonly ensure: () => Promise<string>;
    /** The folder of the guest kernel's. */
    readonly modules: string;
  };
}

const maxConfigBytes = 1 << 20;
const chunks = { highWaterMark: 256 << 10 };
const emptyConfig: ImageConfig = { user: '', workdir: '', environment: {}, ...noRunSettings };

/** No registry has these names, so BuildKit takes only what the host has given it. */
const localNameOf = (identity: string): string => `localhost/coppice/image:${sha256(identity).slice(0, 32)}`;

/** Dockerfiles that begin alike are likely to share their costly steps. */
const openingOf = (text: string): string => /^[ \t]*RUN\s(?:\\[ \t]*\n|.)*/im.exec(text)?.[0] ?? '';

/**
 * Builds a Dockerfile with Docker itself, in a guest, and boots the result. Each build has a fork of that guest to
 * itself, taken after the first build that began as it does, whose layers it may then reuse.
 */
export class BuildKit {
  constructor(
    private readonly parts: BuildKitParts,
    private readonly vms: BuildVms,
    private readonly cache: StageCache,
    private readonly bases: Bases,
  ) {}

  build(job: StageJob, source: DockerfileSource, shape: Shape): Promise<Stage> {
    const { keys, buildKitFiles } = this.parts;
    const { text = '' } = keys.unseal(source.dockerfile);
    const buildArguments = keys.unseal(source.buildArguments);
    return this.bases.withWorkspace(job, async (space) => {
      const images: (FoundImage & { name: string })[] = [];
      for (const { name, source: from } of source.images) {
        const image = from.kind === 'template' ? await this.#imageOf(job, from, shape) : await space.findImage(from);
        images.push({ ...image, name });
      }
      const named = images.map(({ name, digest }) => [name, localNameOf(digest)] as const);
      const identity = JSON.stringify([text, buildArguments, source.context.map((part) => part.contentHash), named]);
      const tag = localNameOf(job.force ? job.buildId : identity);
      const flags = [
        ...(job.force ? ['--no-cache'] : []),
        ...Object.entries(buildArguments).map(([name, value]) => `--build-arg=${name}=${value}`),
      ];
      const build = (shell: Shell) => this.#run(shell, tag, text, source.context, named, flags);

      const inputs = [identity, shape, buildKitFiles.version, this.bases.bootInputs];
      const stage = await this.cache.get(job, '[base] Build with BuildKit', inputs, async () => {
        // What follows holds nothing that could be out of date.
        const shared = { ...job, force: false };
        let engine = await this.#start(shared, shape);
        for (const image of images) engine = await this.#load(shared, engine, image, space);
        if (!job.force) engine = await this.#open(shared, engine, text, build);
        let config = emptyConfig;
        await this.vms.run({ restore: engine.snapshot }, engine.machine, job, async (shell) => {
          await build(shell);
          job.log.say('Exporting the image');
          config = await guardingDisk(space, (guarded) => exportImage(shell, tag, guarded));
          return 'unchanged';
        });
        return this.bases.boot(job, space, config, shape);
      });
      const parent = source.images[0]?.source;
      return { ...stage, launch: parent?.kind === 'template' ? parent.stage.launch : undefined };
    });
  }

  async #extend(job: StageJob, from: Stage, work: (shell: Shell) => Promise<void>): Promise<Stage> {
    const snapshot = await this.vms.run({ restore: from.snapshot }, from.machine, job, async (shell) => {
      await work(shell);
      return 'changed';
    });
    return { ...from, snapshot };
  }

  /** The guest after the first build that began as this one does, which may be this one. */
  async #open(job: StageJob, engine: Stage, text: string, build: (shell: Shell) => Promise<void>): Promise<Stage> {
    const inputs = ['BuildKit', engine.snapshot.snapshotId, openingOf(text)];
    const make = () => this.#extend(job, engine, build);
    return (await this.cache.getSoon(job, '[base] Run the first steps', inputs, make)) ?? engine;
  }

  #start(job: StageJob, { cpuCount, memoryMb }: Shape): Promise<Stage> {
    const { buildKitFiles, site } = this.parts;
    const shape = { kind: 'sandbox', cpuCount, memoryMb, minFreeDiskMb: 2 * buildLimits.imageMb } as const;
    const scripts = ['start-docker.sh', 'runc.sh'].map((name) => sha256(readScript(name)));
    const inputs = [buildKitFiles.version, shape, site.digest, scripts, this.bases.bootInputs];
    return this.cache.get(job, '[base] Start BuildKit', inputs, async () => {
      const archive = await buildKitFiles.ensure().catch((error: unknown) => {
        throw new CoppiceError('Unsupported', `The host needs Debian's mirrors to get BuildKit. ${messageOf(error)}`);
      });
      return this.bases.withWorkspace(job, async (space) => {
        await this.bases.unpacking(space, (guarded) =>
          writeLayout(guarded, {}, async (sink) => {
            for await (const data of createReadStream(archive, chunks)) await sink(data as Buffer);
          }),
        );
        return this.bases.boot(job, space, emptyConfig, shape, (shell) => this.#startDocker(shell));
      });
    });
  }

  async #startDocker(shell: Shell): Promise<void> {
    const { buildKitFiles, site } = this.parts;
    const { files } = shell.guest;
    const modules = readdirSync(buildKitFiles.modules, { recursive: true, encoding: 'utf8' });
    for (const path of modules.filter((name) => basename(name).startsWith('overlay.ko'))) {
      await files.write(`/${basename(path)}`, root, [readFileSync(join(buildKitFiles.modules, path))]);
    }
    await writeNetworkFiles(shell);
    if (Object.keys(site.variables).length > 0) {
      await files.makeDirectory(siteFolder, root).catch(ignore);
      const description = JSON.stringify({ folder: siteFolder, variables: site.variables });
      await files.write('/site.json', root, [Buffer.from(description)]);
      await shell.install('/usr/local/sbin/runc', readScript('runc.sh'));
    }
    await shell.require('start Docker', ['sh', '-c', readScript('start-docker.sh').toString()], asRoot());
  }

  #load(job: StageJob, engine: Stage, image: FoundImage & { name: string }, space: Workspace): Promise<Stage> {
    const inputs = ['BuildKit', engine.snapshot.snapshotId, image.digest];
    return this.cache.get(job, `[base] FROM ${image.name} (${image.digest})`, inputs, async () => {
      const file = join(space.folder, 'image.tar');
      await this.bases.unpacking(space, (guarded) =>
        image.pull(guarded, `docker-archive:image.tar:${localNameOf(image.digest)}`),
      );
      return this.#extend(job, engine, async (shell) => {
        const input = createReadStream(file, chunks);
        await shell.require(`load ${image.name}`, ['docker', 'load', '--quiet'], asRoot(), { input, isQuiet: true });
        await rm(file);
      });
    });
  }

  /** A template as an image. Its files are read out before the guest that will take them is started. */
  async #imageOf(job: StageJob, source: TemplateSource, shape: Shape): Promise<FoundImage> {
    const { keys } = this.parts;
    const { snapshot, machine, defaults } = await this.bases.fromTemplate({ ...job, force: false }, source, shape);
    // Through a mount of its own, which leaves out what is mounted over the disk.
    const script = 'mkdir "$1" && mount --bind / "$1" && tar -c -C "$1" .';
    return {
      digest: `snapshot:${source.stage.snapshot.snapshotId}`,
      pull: async (place, destination) => {
        await this.vms.run({ restore: snapshot }, machine, job, async (shell) => {
          const workdir = defaults.workdir || (await shell.guest.files.findUser(defaults.user)).home;
          const environment = keys.unseal(defaults.environment);
          const config = {
            ...emptyConfig,
            ...unsealRunSettings(keys, defaults.container),
            user: defaults.user,
            workdir,
            environment,
          };
          await writeLayout(place, writeImageConfig(config), (onData) =>
            shell.require(`read ${source.name}`, ...withBusybox(script, `${hiddenFolder}/disk`), { onData }),
          );
          return 'unchanged';
        });
        const config = await copyImage(place, `Cannot read ${source.name}`, `oci:${pulledImage}`, destination);
        await rm(join(place.folder, 'layout'), { recursive: true });
        return config;
      },
    };
  }

  /** Does nothing in a guest that has built this very image. */
  async #run(
    shell: Shell,
    tag: string,
    text: string,
    context: DockerfileSource['context'],
    images: readonly (readonly [name: string, localName: string])[],
    givenFlags: readonly string[],
  ): Promise<void> {
    const { files } = shell.guest;
    if (String(await files.readSmall('/build/done', 200).catch(ignore)) === tag) return;
    await files.remove('/build');
    await files.makeDirectory('/build/context', root);
    for (const { upload } of context) {
      const input = asTar(this.parts.catalog.uploads.read(upload));
      const unpack = ['tar', '--extract', '--no-same-owner', '--same-permissions', '--directory=/build/context'];
      await shell.require('unpack the build context', unpack, asRoot(), { input });
    }
    await files.write('/build/Dockerfile', root, [Buffer.from(text)]);
    // The client has left out what is ignored, and may have done so by another file than the context's own.
    await files.write('/build/Dockerfile.dockerignore', root, [Buffer.from('#\n')]);
    const flags = [...givenFlags];
    for (const [name, localName] of images) {
      // A named context would also replace a stage of that name, so it serves only where a tag cannot.
      if (name.includes('@')) flags.push(`--build-context=${name}=docker-image://${localName}`);
      else await shell.require(`name ${name}`, ['docker', 'tag', '--', localName, name], asRoot());
    }
    const build = ['docker', 'buildx', 'build', '--progress=plain', '--network=host', '--file=/build/Dockerfile'];
    await shell.require('build the Dockerfile', [...build, `--tag=${tag}`, ...flags, '/build/context'], asRoot());
    await files.write('/build/done', root, [Buffer.from(tag)]);
  }
}

/** Leaves the image's files, as one layer, in the workplace's layout. */
async function exportImage(shell: Shell, tag: string, place: Workplace): Promise<ImageConfig> {
  const format = '{"os": {{json .Os}}, "architecture": {{json .Architecture}}, "config": {{json .Config}}}';
  const script =
    'docker image inspect --format "$2" "$1" > /build/config && docker export "$(docker create "$1" unused)"';
  await writeLayout(place, {}, (onData) =>
    shell.require('export the image', ['sh', '-c', script, 'sh', tag, format], asRoot(), { onData }),
  );
  return {
    ...readImageConfig(await shell.guest.files.readSmall('/build/config', maxConfigBytes)),
    inherited: undefined,
  };
}
