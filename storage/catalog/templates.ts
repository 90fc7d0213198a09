import { LRUCache } from 'lru-cache';
import { type Team, teamName, teamOfName, withinTeam } from '../../domain/teams/names.js';
import { buildLimits, dayMs } from '../../domain/templates/build.js';
import { CoppiceError, hasType } from '../../domain/errors.js';
import { sha256 } from '../../domain/keys.js';
import { limits } from '../../domain/limits.js';
import { describePlatform, idSchema } from '../../domain/fleet/machine.js';
import {
  type Boot,
  type Build,
  defaultTag,
  isPublished,
  isSnapshot,
  isTaskTemplate,
  type Template,
  templateSchema,
  type TemplateTarget,
} from '../../domain/templates/template.js';
import type { ObjectStore } from '../stores/object-store.js';
import { Records } from '../stores/records.js';
import { Teams } from '../teams/teams.js';
import { indexKey } from './indexes.js';

/** A name is its template's id in disguise, so a template is one record and changes atomically. */
export const templateIdOfName = (name: string, team?: Team): string =>
  `t${sha256(withinTeam(team, name)).slice(0, 19)}`;

/** Splits `owner/name:tag`. */
export function splitReference(reference: string): { owner?: string; name: string; tag?: string } {
  const colon = reference.indexOf(':');
  const path = colon < 0 ? reference : reference.slice(0, colon);
  const slash = path.indexOf('/');
  return {
    owner: slash < 0 ? undefined : path.slice(0, slash),
    name: path.slice(slash + 1),
    tag: colon < 0 ? undefined : reference.slice(colon + 1),
  };
}

const tagPattern = /^[a-z0-9._-]{1,128}$/;

export function checkedTag(tag: string): string {
  if (tagPattern.test(tag.toLowerCase())) return tag.toLowerCase();
  throw new CoppiceError('BadRequest', `Invalid tag '${tag}': a tag is up to 128 letters, digits, dots, _ and -`);
}

/** Always one of the team's own, whatever owner the reference names. */
export function targetOfName(reference: string, team?: Team): TemplateTarget {
  const { name, tag = defaultTag } = splitReference(reference.toLowerCase());
  if (!/^[a-z0-9_-]{1,128}$/.test(name) || !tagPattern.test(tag)) {
    const rule = 'a name is up to 128 letters, digits, _ and -, and a tag may also have dots';
    throw new CoppiceError('BadRequest', `Invalid name '${reference}': ${rule}`);
  }
  return { templateId: templateIdOfName(name, team), name, team, tags: [tag] };
}

export function buildOfTag(template: Template, tag: string): Build | undefined {
  const buildId = template.tags.find((entry) => entry.tag === tag)?.buildId ?? tag;
  return template.builds.find((build) => build.buildId === buildId);
}

export function requireRoomForTags(template: Template | undefined, tags: readonly string[]): void {
  const present = template?.tags.map(({ tag }) => tag) ?? [];
  if (new Set([...present, ...tags]).size > limits.tagsPerTemplate) {
    throw new CoppiceError('BadRequest', `A template may have at most ${limits.tagsPerTemplate} tags`);
  }
}

function withTags(template: Template, tags: readonly string[], buildId: string): Template {
  requireRoomForTags(template, tags);
  const merged = [
    ...template.tags.filter(({ tag }) => !tags.includes(tag)),
    ...[...new Set(tags)].map((tag) => ({ tag, buildId, createdAt: Date.now() })),
  ];
  const untagged = template.builds.filter((build) => !merged.some((entry) => entry.buildId === build.buildId));
  const recent = untagged.filter(({ createdAt = 0 }) => Date.now() - createdAt < dayMs);
  const spared = recent.slice(-buildLimits.recentUntaggedBuilds);
  const dropped = untagged.slice(0, -limits.untaggedBuildsPerTemplate).filter((build) => !spared.includes(build));
  return { ...template, tags: merged, builds: template.builds.filter((build) => !dropped.includes(build)) };
}

export const snapshotsList = (sandboxId?: string): string => (sandboxId ? `snapshots-of/${sandboxId}` : 'snapshots');

function indexKeysOf(template: Template): string[] {
  const { templateId, team, createdAt, tags } = template;
  const ofSnapshots = tags.flatMap(({ tag }) => {
    const build = buildOfTag(template, tag);
    if (!build?.sandboxId) return [];
    const lists = [snapshotsList(), snapshotsList(build.sandboxId)];
    // With a last dot, so that no tag makes the name of a temporary file.
    return lists.map((list) => indexKey(list, [build.snapshot.takenAt, `${templateId}.${tag}.`], team));
  });
  if (isSnapshot(template)) return ofSnapshots;
  const published = isPublished(template) ? [indexKey('published', [createdAt, templateId])] : [];
  return [indexKey('templates', [createdAt, templateId], team), ...published, ...ofSnapshots];
}

export const tagInPlace = (id: string): string => id.slice(id.indexOf('.') + 1, -1);

const maxOpenBuildIds = 16;

function withOpenBuilds(template: Template, added: readonly string[], closedId?: string): Template {
  const ids = template.openBuildIds && [...new Set([...template.openBuildIds, ...added])];
  const open = ids?.filter((id) => id !== closedId);
  return { ...template, openBuildIds: open && open.length <= maxOpenBuildIds ? open : undefined };
}

export class Templates {
  readonly records: Records<Template>;
  /** Lets sandboxes be made from a known template while the store is down. */
  readonly #lastSeen = new LRUCache<string, Template>({ max: 1024 });

  constructor(
    store: ObjectStore,
    private readonly teams = new Teams(store),
  ) {
    this.records = new Records(store, 'templates/', templateSchema, indexKeysOf);
  }

  /** An owner that is no team here means nothing, since programs written for E2B name theirs. */
  async #lookUp(owner: string | undefined, name: string, team: Team): Promise<Template | undefined> {
    const isOthers = owner !== undefined && owner !== teamName(team) && (await this.teams.find(owner)) !== undefined;
    const ids = isOthers
      ? [templateIdOfName(name, teamOfName(owner))]
      : [templateIdOfName(name, team), templateIdOfName(name), ...(idSchema.safeParse(name).success ? [name] : [])];
    for (const id of new Set(ids)) {
      const template = await this.records.get(id);
      if (template && (template.team === team || isPublished(template))) return template;
    }
    return undefined;
  }

  /** One of the team's own, or else a published one. Whatever tag the reference has is ignored. */
  async find(reference: string, team: Team): Promise<Template | undefined> {
    const { owner, name } = splitReference(reference.toLowerCase());
    const asked = JSON.stringify([team, owner, name]);
    try {
      const template = await this.#lookUp(owner, name, team);
      this.#lastSeen.set(asked, template);
      return template;
    } catch (error) {
      if (hasType(error, 'Unavailable') && this.#lastSeen.has(asked)) return this.#lastSeen.get(asked);
      throw error;
    }
  }

  async resolve(reference: string, team: Team): Promise<{ template: Template; build: Build }> {
    const { name, tag = defaultTag } = splitReference(reference);
    const template = await this.find(reference, team);
    if (!template) throw new CoppiceError('TemplateNotFound', `Template '${name}' not found`);
    const build = buildOfTag(template, tag.toLowerCase());
    if (!build) {
      // Harbor looks for "does not exist" to tell that it should wait for a build.
      const fault = `it does not exist, or its build has not finished`;
      throw new CoppiceError('TemplateNotFound', `Template '${name}' has no tag '${tag}': ${fault}`);
    }
    return { template, build };
  }

  /** Makes the name known before its first build ends. */
  reserve({ templateId, name, team }: TemplateTarget, buildId?: string): Promise<Template> {
    const fresh = { templateId, name, team, createdAt: Date.now(), tags: [], builds: [], openBuildIds: [] };
    return this.records.update(templateId, (current) => {
      if (current && !current.openBuildIds) return current;
      return withOpenBuilds(current ?? fresh, buildId === undefined ? [] : [buildId]);
    });
  }

  /** For a build that takes the place of a deferred one. */
  async replaceOpenBuild(templateId: string, closedId: string, buildId: string): Promise<void> {
    await this.records.update(templateId, (current) =>
      current?.openBuildIds ? withOpenBuilds(current, [buildId], closedId) : current,
    );
  }

  /** Keeps a task's template from its retention. */
  async noteUse(template: Template, now = Date.now()): Promise<void> {
    const isDue = (known: Template): boolean => now - (known.usedAt ?? known.createdAt) > dayMs / 2;
    if (!isTaskTemplate(template) || !isDue(template)) return;
    await this.records.update(template.templateId, (current) =>
      current && isDue(current) ? { ...current, usedAt: now } : current,
    );
  }

  async assignTags({ templateId }: Template, buildId: string, tags: readonly string[]): Promise<void> {
    await this.records.update(templateId, (current) => {
      if (current?.builds.some((build) => build.buildId === buildId)) return withTags(current, tags, buildId);
      throw new CoppiceError('TemplateNotFound', `Build ${buildId} has just been deleted`);
    });
  }

  async setPublic({ templateId }: Template, isPublic: boolean): Promise<void> {
    await this.records.update(templateId, (current) => current && { ...current, isPublic });
  }

  /** Adding the same build again changes nothing. */
  async addBuild({ templateId, name, team, tags }: TemplateTarget, build: Build): Promise<void> {
    await this.records.update(templateId, (current) => {
      if (current?.builds.some(({ buildId }) => buildId === build.buildId)) return current;
      const fresh = {
        templateId,
        name,
        team,
        createdAt: build.snapshot.takenAt,
        tags: [],
        builds: [],
        openBuildIds: [],
      };
      const template = withOpenBuilds(current ?? fresh, [], build.buildId);
      return withTags({ ...template, builds: [...template.builds, build] }, tags, build.buildId);
    });
  }

  /** Takes the place of any for the same platform. Does nothing if the build has been deleted. */
  async addBoot(templateId: string, buildId: string, boot: Boot): Promise<void> {
    const isOther = ({ machine }: Boot): boolean =>
      describePlatform(machine.platform) !== describePlatform(boot.machine.platform);
    const withBoot = (build: Build): Build => ({
      ...build,
      boots: [...(build.boots ?? []).filter(isOther), boot].slice(-buildLimits.bootsPerBuild),
    });
    await this.records.update(
      templateId,
      (current) =>
        current && {
          ...current,
          builds: current.builds.map((build) => (build.buildId === buildId ? withBoot(build) : build)),
        },
    );
  }

  async removeTags({ templateId }: Template, tags: readonly string[]): Promise<void> {
    await this.records.update(templateId, (current) => {
      if (!current) return current;
      const kept = current.tags.filter(({ tag }) => !tags.includes(tag));
      const isFreed = ({ buildId }: Build): boolean =>
        current.tags.some((entry) => entry.buildId === buildId) && !kept.some((entry) => entry.buildId === buildId);
      return { ...current, tags: kept, builds: current.builds.filter((build) => !isFreed(build)) };
    });
  }

  async delete(template: Template): Promise<void> {
    await this.records.delete(template.templateId, template);
    for (const [asked, { templateId }] of [...this.#lastSeen]) {
      if (templateId === template.templateId) this.#lastSeen.delete(asked);
    }
  }
}
