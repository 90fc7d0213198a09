import { randomBytes } from 'node:crypto';
import type { z } from 'zod';
import { CoppiceError } from '../../domain/errors.js';
import { sha256 } from '../../domain/keys.js';
import { type Team, teamName, withinTeam } from '../../domain/teams/names.js';
import type { ObjectStore } from '../stores/object-store.js';
import { Records } from '../stores/records.js';

const stemLength = 16;

/** Things that a team names. An id begins with a hash of the name, so either finds the record in one request. */
export class NamedRecords<Value extends { readonly id: string; readonly name: string }> {
  readonly #records: Records<Value>;

  constructor(
    store: ObjectStore,
    prefix: string,
    schema: z.ZodType<Value>,
    private readonly limit: { readonly most: number; readonly what: string },
  ) {
    this.#records = new Records(store, prefix, schema);
  }

  /** The rest is random, so that a name which is used again gives another id. */
  newId(team: Team, name: string): string {
    return sha256(withinTeam(team, name)).slice(0, stemLength) + randomBytes(8).toString('hex');
  }

  #keyOf(team: Team, id: string): string {
    return `${teamName(team)}/${id.slice(0, stemLength)}`;
  }

  byName(team: Team, name: string): Promise<Value | undefined> {
    return this.#records.get(this.#keyOf(team, this.newId(team, name)));
  }

  /** The one whose own id begins as this does. */
  async byStemOf(team: Team, id: string): Promise<Value | undefined> {
    return /^[0-9a-f]{32}$/.test(id) ? this.#records.get(this.#keyOf(team, id)) : undefined;
  }

  async byId(team: Team, id: string): Promise<Value | undefined> {
    const value = await this.byStemOf(team, id);
    return value?.id === id ? value : undefined;
  }

  async list(team: Team): Promise<Value[]> {
    return [...(await this.#records.all(`${teamName(team)}/`)).values()];
  }

  /** False if the name is taken. */
  async add(team: Team, value: Value): Promise<boolean> {
    const { most, what } = this.limit;
    if ((await this.#records.ids(`${teamName(team)}/`)).length >= most) {
      throw new CoppiceError('WrongState', `A team may have at most ${most} ${what}`);
    }
    return (await this.#records.update(this.#keyOf(team, value.id), (current) => current ?? value)).id === value.id;
  }

  /** Gives nothing if it has been deleted. */
  change(team: Team, id: string, change: (current: Value) => Value): Promise<Value | undefined> {
    return this.#records.update(this.#keyOf(team, id), (current) => (current?.id === id ? change(current) : undefined));
  }

  delete(team: Team, id: string): Promise<void> {
    return this.#records.delete(this.#keyOf(team, id));
  }
}
