import { ignore } from '../../domain/async.js';
import type { Host } from '../../domain/fleet/fleet.js';
import { canRestore, describePlatform, type Platform } from '../../domain/fleet/machine.js';
import { stateOfHost } from '../../domain/fleet/states.js';
import type { Team } from '../../domain/teams/names.js';
import type { BootRequest } from '../../domain/templates/build.js';
import type { Boot, Build, Template } from '../../domain/templates/template.js';
import type { Catalog } from './catalog.js';

/** The workflows that boot a build's disk for another platform. One runs at a time for a build and a platform. */
export interface BootWorkflows {
  start(request: BootRequest): Promise<void>;
  /** Fails as `Unavailable` if it takes long, and goes on. */
  run(request: BootRequest): Promise<Boot>;
}

/** A fleet seldom changes platform, so a start waits for no fresher list unless this one gives cause. */
const usualFleetAgeMs = 5000;

/** What most of these hosts can restore, which is that of the oldest kernel. */
function commonPlatformOf(hosts: readonly Host[]): Platform | undefined {
  const platforms = new Map(hosts.map(({ platform }) => [describePlatform(platform), platform]));
  const reach = (taken: Platform): number => hosts.filter(({ platform }) => canRestore(platform, taken)).length;
  return [...platforms.values()].sort((a, b) => reach(b) - reach(a))[0];
}

const bootOn = (host: Host, build: Build): Boot | undefined =>
  [build, ...(build.boots ?? [])].find(({ machine }) => canRestore(host.platform, machine.platform));

function bootRequestOf({ templateId }: Template, build: Build, platform: Platform): BootRequest {
  const { buildId, snapshot, machine, defaults, launch, beforeLaunch } = build;
  return { templateId, buildId, platform, stage: { snapshot, machine, defaults, launch, beforeLaunch } };
}

/** A template is a disk, and its memory only saves a boot. So one that no host can restore is booted anew. */
export class TemplateBoots {
  constructor(
    private readonly catalog: Catalog,
    private readonly workflows: BootWorkflows,
  ) {}

  async #hostsFor({ machine }: Build, maxAgeMs?: number): Promise<Host[]> {
    const hosts = await this.catalog.fleet.recent(maxAgeMs).catch(() => []);
    return hosts.filter(
      (host) => stateOfHost(host, Date.now()) === 'ready' && host.memory.capacityMb >= machine.memoryMb,
    );
  }

  /** The build, with the snapshot and the machine that a sandbox should start from now: on that host, or on any. */
  async resolve(reference: string, team: Team, host?: Host): Promise<{ template: Template; build: Build }> {
    const { template, build } = await this.catalog.templates.resolve(reference, team);
    await this.catalog.templates.noteUse(template).catch(ignore);
    // The memory of a sandbox's snapshot is its user's data.
    if (build.sandboxId !== undefined) return { template, build };
    const { snapshot, machine } = await (host ? this.#chooseFor(host, template, build) : this.#choose(template, build));
    return { template, build: { ...build, snapshot, machine } };
  }

  async #chooseFor(host: Host, template: Template, build: Build): Promise<Boot> {
    return bootOn(host, build) ?? this.workflows.run(bootRequestOf(template, build, host.platform));
  }

  async #choose(template: Template, build: Build): Promise<Boot> {
    const bootFor = (host: Host): Boot | undefined => bootOn(host, build);
    const hasRoom = ({ memory }: Host): boolean => memory.roomMb >= build.machine.memoryMb;
    const anyOf = (hosts: readonly Host[]): Boot | undefined => {
      const fitting = hosts.flatMap((host) => bootFor(host) ?? []);
      return fitting[Math.floor(Math.random() * fitting.length)];
    };
    const usual = await this.#hostsFor(build, usualFleetAgeMs);
    const roomy = anyOf(usual.filter(hasRoom));
    if (roomy) return roomy;

    const hosts = usual.every(bootFor) ? usual : await this.#hostsFor(build);
    const known = anyOf(hosts.filter(hasRoom)) ?? anyOf(hosts);
    const platform = commonPlatformOf(hosts.filter((host) => !bootFor(host) && (!known || hasRoom(host))));
    if (!platform) return known ?? build;
    const request = bootRequestOf(template, build, platform);
    if (!known) return this.workflows.run(request);
    // Its own hosts are full, so the next starts may use the others.
    this.workflows.start(request).catch(ignore);
    return known;
  }
}
