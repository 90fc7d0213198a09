import { randomBytes } from 'node:crypto';
import { z } from 'zod';
import { CoppiceError } from '../../domain/errors.js';
import { sameSecret, sha256 } from '../../domain/keys.js';
import { type KeyView, keyViewSchema, teamLimits } from '../../domain/teams/team.js';
import type { ObjectStore } from '../stores/object-store.js';
import { RecentReads } from '../stores/recent-reads.js';
import { Records } from '../stores/records.js';
import { teamLagMs } from './teams.js';

const keyRecordSchema = z.object({ view: keyViewSchema, sha256: z.string() });
type KeyRecord = z.infer<typeof keyRecordSchema>;

const idOf = (key: string): string => sha256(key).slice(0, 20);

/** The keys that administrators have made. Each has 160 random bits, so a plain hash hides it. */
export class ApiKeys {
  readonly #records: Records<KeyRecord>;
  readonly #recent: RecentReads<KeyRecord>;

  constructor(store: ObjectStore) {
    this.#records = new Records(store, 'teams/keys/', keyRecordSchema);
    this.#recent = new RecentReads(this.#records, teamLagMs);
  }

  async find(key: string): Promise<KeyView | undefined> {
    const record = /^e2b_[0-9a-f]{40}$/.test(key) ? await this.#recent.get(idOf(key)) : undefined;
    return record && sameSecret(record.sha256, sha256(key)) ? record.view : undefined;
  }

  async list(): Promise<KeyView[]> {
    const views = [...(await this.#records.all()).values()].map(({ view }) => view);
    return views.sort((a, b) => a.createdAt.localeCompare(b.createdAt));
  }

  async add(asked: Pick<KeyView, 'team' | 'name' | 'isAdmin'>): Promise<KeyView & { key: string }> {
    if ((await this.#records.ids()).length >= teamLimits.keysPerCluster) {
      throw new CoppiceError('WrongState', `A cluster may have at most ${teamLimits.keysPerCluster} keys`);
    }
    const key = `e2b_${randomBytes(20).toString('hex')}`;
    const view = { keyId: idOf(key), ...asked, suffix: key.slice(-4), createdAt: new Date().toISOString() };
    await this.#records.put(view.keyId, { view, sha256: sha256(key) });
    return { ...view, key };
  }

  async revoke(keyId: string): Promise<void> {
    if (!/^[0-9a-f]{20}$/.test(keyId) || (await this.#records.isMissing(keyId))) {
      throw new CoppiceError('NotFound', `Key ${keyId} was not found; \`coppice keys\` shows the ids`);
    }
    await this.#records.delete(keyId);
    this.#recent.noteWrite(keyId, undefined);
  }
}
