const maxEdits = 3;

const simplified = (name: string): string => name.toLowerCase().replace(/^coppice_|[^a-z0-9]/g, '');

function editsBetween(a: string, b: string): number {
  let row = Array.from({ length: b.length + 1 }, (_, column) => column);
  for (let i = 0; i < a.length; i++) {
    const next = [i + 1];
    for (let j = 0; j < b.length; j++) {
      next.push(Math.min((row[j + 1] ?? 0) + 1, (next[j] ?? 0) + 1, (row[j] ?? 0) + Number(a[i] !== b[j])));
    }
    row = next;
  }
  return row[b.length] ?? 0;
}

export function nearestName(given: string, known: readonly string[]): string | undefined {
  const [best] = known
    .map((name) => ({ name, edits: editsBetween(simplified(given), simplified(name)) }))
    .filter(({ edits }) => edits <= Math.min(maxEdits, simplified(given).length / 2))
    .sort((a, b) => a.edits - b.edits);
  return best?.name;
}

/** A sentence to append to an error about a setting, with its leading space. */
export function didYouMean(given: string, known: readonly string[]): string {
  const nearest = nearestName(given, known);
  return nearest === undefined ? ' docs/configuration.md lists the settings.' : ` Did you mean ${nearest}?`;
}
