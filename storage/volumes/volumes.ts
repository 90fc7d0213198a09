import { z } from 'zod';
import { mapLimited } from '../../domain/async.js';
import { CoppiceError, unsupported } from '../../domain/errors.js';
import type { Team } from '../../domain/teams/names.js';
import { dayMs } from '../../domain/templates/build.js';
import type { Build } from '../../domain/templates/template.js';
import type { Mount } from '../../domain/volumes/mount.js';
import { type MountRequest, volumeLimits } from '../../domain/volumes/volume.js';
import type { ObjectStore } from '../stores/object-store.js';
import { Records } from '../stores/records.js';
import { NamedRecords } from '../teams/named-records.js';
import { VolumeContents, volumeNotFound } from './contents.js';

const volumeSchema = z.object({ id: z.string(), name: z.string() });
export type Volume = z.infer<typeof volumeSchema>;

/** Each team's volumes, by name. */
export class Volumes {
  readonly contents: VolumeContents;
  /** The versions that have been mounted, as `<volume>/<version>`. Collection keeps them. */
  readonly pins: Records<{ usedAt: number }>;
  readonly #records: NamedRecords<Volume>;

  constructor(store: ObjectStore) {
    this.contents = new VolumeContents(store);
    this.pins = new Records(store, 'volumes/pins/', z.object({ usedAt: z.number() }));
    this.#records = new NamedRecords(store, 'volumes/names/', volumeSchema, {
      most: volumeLimits.perTeam,
      what: 'volumes',
    });
  }

  list(team: Team): Promise<Volume[]> {
    return this.#records.list(team);
  }

  async get(team: Team, volumeId: string): Promise<Volume> {
    const volume = await this.#records.byId(team, volumeId);
    if (!volume) throw volumeNotFound(volumeId);
    return volume;
  }

  async add(team: Team, name: string): Promise<Volume> {
    const volume = { id: this.#records.newId(team, name), name };
    // The name last, so that no volume lacks a head.
    await this.contents.start(volume.id);
    try {
      if (await this.#records.add(team, volume)) return volume;
      throw new CoppiceError('BadRequest', `A volume named ${name} already exists`);
    } catch (error) {
      if (!(await this.#records.byId(team, volume.id))) await this.contents.end(volume.id);
      throw error;
    }
  }

  async delete(team: Team, volumeId: string): Promise<void> {
    await this.contents.end((await this.get(team, volumeId)).id);
    await this.#records.delete(team, volumeId);
  }

  async usageOf(team: Team): Promise<{ volumes: number; volumeBytes: number }> {
    const heads = await mapLimited(await this.list(team), 16, ({ id }) => this.contents.heads.getIfReadable(id));
    return { volumes: heads.length, volumeBytes: heads.reduce((sum, head) => sum + (head?.bytes ?? 0), 0) };
  }

  /** Gives the id of each name. */
  async requireNamed(team: Team, asked: readonly MountRequest[] = []): Promise<Map<string, string>> {
    const found = await mapLimited([...new Set(asked.map(({ name }) => name))], 8, async (name) => {
      const volume = await this.#records.byName(team, name);
      if (!volume) throw new CoppiceError('BadRequest', `There is no volume named ${name}`);
      return [name, volume.id] as const;
    });
    return new Map(found);
  }

  async #pinLatest(volumeId: string): Promise<string> {
    const { version } = await this.contents.head(volumeId);
    const refreshed = (pin?: { usedAt: number }) =>
      pin && Date.now() - pin.usedAt < dayMs ? pin : { usedAt: Date.now() };
    await this.pins.update(`${volumeId}/${version}`, refreshed, { replaceDamaged: true });
    return version;
  }

  async mountsFor(
    team: Team,
    asked: readonly MountRequest[] | undefined,
    { defaults }: Build,
  ): Promise<Mount[] | undefined> {
    if (!asked?.length) return undefined;
    if (defaults.isStack) throw unsupported('volumes in a Compose stack');
    const ids = await this.requireNamed(team, asked);
    return mapLimited(asked, 8, async (mount) => {
      const volumeId = ids.get(mount.name) ?? '';
      return { ...mount, volumeId, version: mount.mode === 'shared' ? undefined : await this.#pinLatest(volumeId) };
    });
  }
}
