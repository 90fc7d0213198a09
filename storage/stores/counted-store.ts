import { storeRequests } from '../../domain/process/metrics.js';
import { keysPerRequest, type ObjectStore } from './object-store.js';

/** The same store, with its requests in the metrics. A key's first folder is its area. */
export function counted(store: ObjectStore): ObjectStore {
  const count = <Value>(operation: string, key: string, request: Value, times = 1): Value => {
    storeRequests.inc({ operation, area: key.slice(0, key.indexOf('/')) }, times);
    return request;
  };
  const countList = async <Item>(prefix: string, listing: Promise<Item[]>): Promise<Item[]> => {
    const items = await count('list', prefix, listing);
    return count('list', prefix, items, Math.max(0, Math.ceil(items.length / keysPerRequest) - 1));
  };
  return {
    get: (key) => count('get', key, store.get(key)),
    getRange: (key, offset, bytes) => count('get', key, store.getRange(key, offset, bytes)),
    put: (key, data) => count('put', key, store.put(key, data)),
    putIf: (key, data, version) => count('put', key, store.putIf(key, data, version)),
    delete: (key) => count('delete', key, store.delete(key)),
    list: (prefix) => countList(prefix, store.list(prefix)),
    page: (prefix, after, limit) => countList(prefix, store.page(prefix, after, limit)),
  };
}
