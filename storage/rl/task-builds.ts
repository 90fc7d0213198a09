import { mapLimited } from '../../domain/async.js';
import type { Team } from '../../domain/teams/names.js';
import { buildLimits, type BuildRef, dayMs } from '../../domain/templates/build.js';
import { CoppiceError, hasType } from '../../domain/errors.js';
import { uuidOf } from '../../domain/keys.js';
import type { BuildTurn } from '../../domain/rl/messages.js';
import { defaultBuildSeconds, type Task } from '../../domain/rl/task.js';
import { defaultTag } from '../../domain/templates/template.js';
import { Builds, type DeferredBuild } from '../catalog/builds.js';
import { splitReference, Templates } from '../catalog/templates.js';
import { Uploads } from '../catalog/uploads.js';
import type { ObjectStore } from '../stores/object-store.js';
import { asUnreadable, UnreadableRecord } from '../stores/records.js';

/** For a claim to get its record, and for a build that is late to be stopped. */
const graceMs = 60_000;

/** A template that a task needs. */
export interface Need {
  readonly template: string;
  readonly team?: Team;
  readonly timeoutSeconds: number;
}

export interface Claimant {
  /** Those with the same round share their failures, and no others. */
  readonly round: string;
  readonly owner: string;
}

type Standing =
  | Exclude<BuildTurn, { state: 'claimed' }>
  | { readonly state: 'free'; readonly recipe: DeferredBuild; readonly build: BuildRef };

export function needsOf(task: Task): Need[] {
  const separate = (task.subtasks ?? [task]).flatMap(({ verifier }) => verifier.environment ?? []);
  return [task.environment, ...separate].map(({ template, buildTimeoutSeconds }) => ({
    template,
    ...(task.team !== undefined && { team: task.team }),
    timeoutSeconds: buildTimeoutSeconds ?? defaultBuildSeconds,
  }));
}

/** The deferred builds of tasks' templates. One runs at a time for a template, whoever needs it. */
export class TaskBuilds {
  readonly #templates: Templates;
  readonly #builds: Builds;
  readonly #uploads: Uploads;

  constructor(store: ObjectStore) {
    this.#templates = new Templates(store);
    this.#builds = new Builds(store);
    this.#uploads = new Uploads(store);
  }

  async isBuilt(reference: string, team: Team): Promise<boolean> {
    try {
      await this.#templates.resolve(reference, team);
      return true;
    } catch (error) {
      if (hasType(error, 'TemplateNotFound')) return false;
      throw error;
    }
  }

  /** Keeps it from its retention. */
  async noteUse(reference: string, team: Team): Promise<void> {
    const template = await this.#templates.find(reference, team);
    if (template) await this.#templates.noteUse(template);
  }

  /** None once it has expired, or its template was deleted. */
  async recipeOf(reference: string, team: Team): Promise<DeferredBuild | undefined> {
    const { tag = defaultTag } = splitReference(reference.toLowerCase());
    const template = await this.#templates.find(reference, team);
    if (template?.team !== team) return undefined;
    const recipe = template && (await this.#builds.deferred.get(template.templateId));
    return recipe?.asked.tags.includes(tag) && Date.now() - recipe.usedAt <= buildLimits.keepMs ? recipe : undefined;
  }

  /** Counts as using the recipe and its uploads. */
  async keep(reference: string, team: Team, now = Date.now()): Promise<void> {
    const recipe = await this.recipeOf(reference, team);
    if (!recipe || now - recipe.usedAt < dayMs / 2) return;
    const { templateId } = recipe.asked;
    await mapLimited(recipe.hashes, 4, (hash) => this.#uploads.find(templateId, hash, now));
    await this.#builds.deferred.update(templateId, (current) => current && { ...current, usedAt: now });
  }

  /** A build whose workflow was terminated may read `building` for ever, so none is waited for past its time. */
  async #isBusy({ asked, claim }: DeferredBuild, { timeoutSeconds }: Need): Promise<boolean> {
    const records = await this.#builds.list(asked.templateId);
    const now = Date.now();
    if (claim && !records.some(({ buildId }) => buildId === claim.buildId) && now - claim.at < graceMs) return true;
    return records.some(({ status, buildId, updatedAt }) => {
      const until = buildId === claim?.buildId ? claim.until : updatedAt + 1000 * timeoutSeconds;
      return status === 'building' && now < until + graceMs;
    });
  }

  /** Changes nothing. */
  async standingOf(need: Need, { round, owner }: Claimant): Promise<Standing> {
    if (await this.isBuilt(need.template, need.team)) return { state: 'built' };
    const recipe = await this.recipeOf(need.template, need.team);
    if (!recipe) {
      const cause = `it was deleted, or its recipe lay unused for ${buildLimits.keepMs / dayMs} days`;
      throw new CoppiceError('TemplateNotFound', `Template '${need.template}' not found: ${cause}. Add the task again`);
    }
    const { templateId } = recipe.asked;
    const build = { templateId, buildId: uuidOf(`${round} ${templateId} ${need.timeoutSeconds}`) };
    const record = await this.#builds.get(build);
    const isOwn = recipe.claim?.owner === owner && recipe.claim.buildId === build.buildId;
    const isBusy = !isOwn && (await this.#isBusy(recipe, need));
    // Again, since a build may have ended meanwhile.
    if (await this.isBuilt(need.template, need.team)) return { state: 'built' };
    if (record?.status === 'error' || record?.status === 'ready') return { state: 'failed', build };
    return isBusy ? { state: 'busy' } : { state: 'free', recipe, build };
  }

  /** If nobody is building the template, the claimant must. A repeat gets the same build. */
  async claim(need: Need, claimant: Claimant): Promise<BuildTurn> {
    const standing = await this.standingOf(need, claimant);
    if (standing.state !== 'free') return standing;
    const { recipe, build } = standing;
    const { timeoutSeconds } = need;
    const at = Date.now();
    const claim = { owner: claimant.owner, buildId: build.buildId, at, until: at + 1000 * timeoutSeconds };
    const updated = await this.#builds.deferred.update(build.templateId, (current) =>
      current && JSON.stringify(current.claim) === JSON.stringify(recipe.claim) ? { ...current, claim } : current,
    );
    if (updated?.claim !== claim) return { state: 'busy' };
    await this.#templates.replaceOpenBuild(build.templateId, updated.asked.buildId, build.buildId);
    await this.#builds.add({ ...updated.asked, ...build, status: 'building', createdAt: at, updatedAt: at });
    await this.#builds.dropIfWaiting(updated.asked);
    return { state: 'claimed', input: { ...updated.input, ...build }, timeoutSeconds };
  }

  /** Only a build that has not ended, and can be read, changes. */
  async giveUp(build: BuildRef, message: string): Promise<void> {
    await this.#builds.advance(build, { status: 'error', reason: { message } }).catch(asUnreadable);
  }

  async causeOf(build: BuildRef): Promise<string> {
    const record = await this.#builds.get(build).catch(asUnreadable);
    if (record instanceof UnreadableRecord) return record.message;
    return record?.reason ? `The build of ${record.name} failed: ${record.reason.message}` : 'Its template was deleted';
  }
}
