import { CoppiceError } from '../../domain/errors.js';
import { randomPrefix } from '../../domain/secrets/header-rules.js';
import { type Secret, secretIdPrefix, secretLimits, secretSchema } from '../../domain/secrets/secret.js';
import type { Team } from '../../domain/teams/names.js';
import type { ObjectStore } from '../stores/object-store.js';
import { NamedRecords } from './named-records.js';

const secretNotFound = (idOrName: string): CoppiceError =>
  new CoppiceError('NotFound', `Secret ${idOrName} was not found`);

export class Secrets {
  readonly #records: NamedRecords<Secret>;

  constructor(store: ObjectStore) {
    this.#records = new NamedRecords(store, 'secrets/', secretSchema, { most: secretLimits.perTeam, what: 'secrets' });
  }

  list(team: Team): Promise<Secret[]> {
    return this.#records.list(team);
  }

  async get(team: Team, idOrName: string): Promise<Secret> {
    const wanted = idOrName.toLowerCase();
    const secret = wanted.startsWith(secretIdPrefix)
      ? await this.#records.byId(team, wanted.slice(secretIdPrefix.length))
      : await this.#records.byName(team, wanted);
    if (!secret) throw secretNotFound(idOrName);
    return secret;
  }

  /** By what a placeholder holds. */
  async findReferenced(team: Team, reference: string): Promise<Secret | undefined> {
    const randomId = reference.startsWith(randomPrefix) ? reference.slice(randomPrefix.length) : undefined;
    const secret = await (randomId
      ? this.#records.byStemOf(team, randomId)
      : this.#records.byName(team, reference.toLowerCase()));
    return secret?.randomId === randomId ? secret : undefined;
  }

  async add(team: Team, given: Pick<Secret, 'name' | 'content' | 'metadata'>, isRandomized: boolean): Promise<Secret> {
    const now = new Date().toISOString();
    const newId = (): string => this.#records.newId(team, given.name);
    const secret = {
      ...given,
      id: newId(),
      randomId: isRandomized ? newId() : undefined,
      version: 1,
      createdAt: now,
      updatedAt: now,
    };
    if (await this.#records.add(team, secret)) return secret;
    throw new CoppiceError('WrongState', `A secret named ${given.name} already exists`);
  }

  async update(
    team: Team,
    idOrName: string,
    content: Secret['content'],
    metadata?: Secret['metadata'],
  ): Promise<Secret> {
    const updated = await this.#records.change(team, (await this.get(team, idOrName)).id, (current) => ({
      ...current,
      content,
      metadata: metadata ?? current.metadata,
      version: current.version + 1,
      updatedAt: new Date().toISOString(),
    }));
    if (!updated) throw secretNotFound(idOrName);
    return updated;
  }

  async delete(team: Team, idOrName: string): Promise<void> {
    await this.#records.delete(team, (await this.get(team, idOrName)).id);
  }
}
