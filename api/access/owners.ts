import { LRUCache } from 'lru-cache';
import { sandboxNotFound } from '../../domain/errors.js';
import { idSchema } from '../../domain/fleet/machine.js';
import type { Team } from '../../domain/teams/names.js';
import type { Catalog } from '../../storage/catalog/catalog.js';
import type { Episodes } from '../rl/episodes.js';
import { notFound } from '../rl/ids.js';
import type { Rollouts } from '../rl/rollouts.js';
import type { SandboxWorkflows } from '../temporal/sandbox-workflows.js';

export interface Owned {
  readonly team?: Team;
}

/** Knows whose each sandbox, episode and rollout is, which never changes. Another team's is answered as a missing one. */
export class Owners {
  readonly #known = new LRUCache<string, Owned>({ max: 100_000 });

  constructor(
    private readonly workflows: SandboxWorkflows,
    private readonly episodes: Episodes,
    private readonly rollouts: Rollouts,
    private readonly catalog: Catalog,
  ) {
    workflows.on('record', ({ spec }) => this.#known.set(`sandbox ${spec.sandboxId}`, { team: spec.team }));
  }

  /** What cannot be found counts as the default team's, which is then told by the route what is wrong with it. */
  async #isOwn(kind: string, id: string, team: Team, find: () => Promise<Owned | undefined>): Promise<boolean> {
    const key = `${kind} ${id}`;
    const owned = this.#known.get(key) ?? (idSchema.safeParse(id).success ? await find() : undefined);
    if (owned) this.#known.set(key, { team: owned.team });
    return owned?.team === team;
  }

  /** With `mayHaveEnded` it also looks among those that Temporal has forgotten. */
  async requireSandbox(sandboxId: string, team: Team, mayHaveEnded = false): Promise<void> {
    const find = async (): Promise<Owned | undefined> => {
      const { record } = await this.workflows.describe(sandboxId);
      return (record ?? (mayHaveEnded ? await this.catalog.lineage.find(sandboxId) : undefined))?.spec;
    };
    if (!(await this.#isOwn('sandbox', sandboxId, team, find))) throw sandboxNotFound(sandboxId);
  }

  async requireEpisode(id: string, team: Team): Promise<void> {
    if (!(await this.#isOwn('episode', id, team, () => this.episodes.ownerOf(id)))) throw notFound('Episode', id);
  }

  async requireRollout(id: string, team: Team): Promise<void> {
    if (!(await this.#isOwn('rollout', id, team, () => this.rollouts.ownerOf(id)))) throw notFound('Rollout', id);
  }
}
