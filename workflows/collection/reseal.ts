import type { Resealing } from '../../activities/maintenance.js';
import { maintenance } from '../shared/activity-options.js';
import { toFailure } from '../shared/failures.js';

/** Seals the store's records anew, with the secret whose fingerprint this is. */
export async function resealStore(fingerprint: string): Promise<Pick<Resealing, 'records' | 'unopened'>> {
  try {
    let state = await maintenance.reseal(fingerprint, null);
    while (state.folder !== undefined) state = await maintenance.reseal(fingerprint, state);
    return { records: state.records, unopened: state.unopened };
  } catch (error) {
    throw toFailure(error);
  }
}
