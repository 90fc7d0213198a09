/** All that says what a page shows is in its address, so that a link, a reload and Back give the same. */
export interface Address {
  readonly name: string;
  readonly id: string;
  readonly query: URLSearchParams;
}

export function readAddress(): Address {
  const [, name = '', id = '', query] = /^#\/(\w+)(?:\/([a-z0-9]+))?(?:\?(.*))?$/.exec(location.hash) ?? [];
  return { name, id, query: new URLSearchParams(query) };
}

/** The page stays, and no entry is added to the history. An empty value takes its name out of the query. */
export function amendAddress(changes: Readonly<Record<string, string>>, newId?: string): void {
  const { name, id, query } = readAddress();
  for (const [key, value] of Object.entries(changes)) {
    if (value === '') query.delete(key);
    else query.set(key, value);
  }
  const path = [name, newId ?? id].filter(Boolean).join('/');
  history.replaceState(null, '', `#/${path}${query.size > 0 ? '?' : ''}${query.toString()}`);
}
