/** What a rotation of the cluster's secret changes in the store. */
import { mapLimited } from '../../domain/async.js';
import { CoppiceError, hasType } from '../../domain/errors.js';
import type { Keys } from '../../domain/keys.js';
import { parseJson } from '../../domain/rl/any-json.js';
import { type Sealed, sealedSchema } from '../../domain/templates/template.js';
import { keysPerRequest, type ObjectStore } from '../stores/object-store.js';
import { Records } from '../stores/records.js';

const maxAttempts = 10;

/** Those whose records last, and may have sealed values. */
const folders = [
  ...['secrets/', 'teams/records/', 'templates/', 'builds/deferred/', 'builds/steps/', 'lineage/trees/'],
  ...['rl/tasks/', 'rl/plans/', 'rl/holds/', 'rl/kept/'],
];

/** They hold any JSON, which may look sealed. */
const usersFields = new Set(['metadata', 'parameters']);

const earlierSecretsIn = (store: ObjectStore): Records<Sealed> => new Records(store, 'keys/', sealedSchema);

export async function learnEarlierSecrets(store: ObjectStore, keys: Keys): Promise<void> {
  const sealed = await earlierSecretsIn(store).get('earlier');
  if (sealed) keys.learnEarlierSecrets(sealed);
}

/** Under the present secret, so that open workflows outlive the rotation. */
export async function keepEarlierSecrets(store: ObjectStore, keys: Keys): Promise<void> {
  await earlierSecretsIn(store).update('earlier', (current) => {
    if (current) keys.learnEarlierSecrets(current);
    return keys.sealEarlierSecrets();
  });
}

export interface Resealing {
  /** Absent once it is over. */
  readonly folder?: string;
  readonly after?: string;
  readonly records: number;
  /** Values that look sealed, and that no secret of the cluster's opens. They stay as they are. */
  readonly unopened: number;
}

export const newResealing: Resealing = { folder: folders[0], records: 0, unopened: 0 };

async function resealRecord(store: ObjectStore, keys: Keys, key: string) {
  for (let attempt = 0; attempt < maxAttempts; attempt++) {
    const counts = { records: 0, unopened: 0 };
    const stored = await store.get(key);
    const record = stored && parseJson(stored.data.toString());
    const ofUsers = new WeakSet();
    const text = JSON.stringify(record, function (this: object, name, sealed: unknown) {
      if (usersFields.has(name) || ofUsers.has(this)) {
        if (sealed instanceof Object) ofUsers.add(sealed);
        return sealed;
      }
      if (name !== 'sealed' || typeof sealed !== 'string') return sealed;
      try {
        const resealed = keys.reseal({ sealed }).sealed;
        if (resealed !== sealed) counts.records = 1;
        return resealed;
      } catch (error) {
        if (!hasType(error, 'Corrupt')) throw error;
        counts.unopened++;
        return sealed;
      }
    });
    if (counts.records === 0 || (await store.putIf(key, Buffer.from(text), stored?.version))) return counts;
  }
  throw new CoppiceError('Busy', `Too many writers are changing ${key}`);
}

export async function resealPage(store: ObjectStore, keys: Keys, from: Resealing): Promise<Resealing> {
  const { folder = '' } = from;
  const entries = await store.page(folder, from.after, keysPerRequest);
  const counts = [from, ...(await mapLimited(entries, 16, ({ key }) => resealRecord(store, keys, key)))];
  const after = entries[keysPerRequest - 1]?.key;
  return {
    folder: after === undefined ? folders[folders.indexOf(folder) + 1] : folder,
    after,
    records: counts.reduce((sum, { records }) => sum + records, 0),
    unopened: counts.reduce((sum, { unopened }) => sum + unopened, 0),
  };
}
