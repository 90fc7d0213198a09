import { z } from 'zod';
import { CoppiceError } from '../../domain/errors.js';
import { sha256 } from '../../domain/keys.js';
import { rlLimits } from '../../domain/rl/limits.js';
import { type Team, withinTeam } from '../../domain/teams/names.js';
import { unwrap, wrap } from '../envelope.js';
import type { ObjectStore } from '../stores/object-store.js';
import { Records } from '../stores/records.js';
import { scratchKey } from './scratch.js';

const entrySchema = z.object({ path: z.string(), type: z.enum(['file', 'folder', 'link']), mode: z.int() });

/** A link's content is its target. */
export type Entry = z.infer<typeof entrySchema> & { readonly content: Buffer };

/** Files that are on their way into a guest. Hosts write them one by one, so no archiver in a guest is trusted. */
export class Bundle {
  readonly entries: Entry[] = [];
  #bytes = 0;

  constructor(private readonly what: string) {}

  get roomBytes(): number {
    return rlLimits.bundleBytes - this.#bytes;
  }

  /** Fails unless that many more bytes fit. */
  reserve(bytes: number): void {
    if (bytes <= this.roomBytes && this.entries.length < rlLimits.bundleEntries) return;
    const limit = `${rlLimits.bundleEntries} entries and ${rlLimits.bundleBytes >> 20} MiB`;
    throw new CoppiceError('BadRequest', `${this.what} may have at most ${limit}`);
  }

  add(entry: Entry): void {
    const bytes = entry.content.length + Buffer.byteLength(JSON.stringify(entry.path));
    this.reserve(bytes);
    this.#bytes += bytes;
    this.entries.push(entry);
  }

  encode(): Buffer {
    const header = this.entries.map(({ path, type, mode }) => ({ path, type, mode }));
    return wrap(
      'bundle',
      header,
      this.entries.map(({ content }) => content),
    );
  }
}

const keyOf = (id: string): string => (id.includes('-') ? scratchKey(id) : `rl/files/${id}`);

export class Bundles {
  /** The default team's bundles have none. */
  readonly #owners: Records<string>;

  constructor(private readonly store: ObjectStore) {
    this.#owners = new Records(store, 'rl/file-owners/', z.string());
  }

  /** Kept for good, under the hash of its content and its team. */
  async put(bundle: Bundle, team: Team): Promise<string> {
    const data = bundle.encode();
    const id = team === undefined ? sha256(data) : sha256(withinTeam(team, sha256(data)));
    if (await this.has(id, team)) return id;
    if (team !== undefined) await this.#owners.put(id, team);
    await this.store.put(keyOf(id), data);
    return id;
  }

  async has(id: string, team: Team): Promise<boolean> {
    return (await this.store.getRange(keyOf(id), 0, 1)) !== undefined && (await this.#owners.get(id)) === team;
  }

  /** Also one that was put among the scratch objects. */
  async read(id: string): Promise<Entry[]> {
    const stored = await this.store.get(keyOf(id));
    if (!stored) throw new CoppiceError('Corrupt', `The files ${id} are not in the store`);
    const { header, part } = unwrap('bundle', z.array(entrySchema), stored.data);
    return header.map((entry, index) => ({ ...entry, content: part(index) }));
  }
}
