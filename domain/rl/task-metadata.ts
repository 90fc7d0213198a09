/** A task's metadata is its user's own, so none is a reason to refuse the task: what cannot be kept is left out. */
import { jsonBytes } from '../json.js';
import { abridged, wellFormed } from '../text.js';

/** Every trajectory and sequence repeats it. */
export const metadataBytes = 64 << 10;

const isTable = (value: unknown): value is Record<string, unknown> =>
  typeof value === 'object' && value !== null && !Array.isArray(value);

function plainPart(_key: string, value: unknown): unknown {
  if (typeof value === 'bigint' || (typeof value === 'number' && !Number.isFinite(value))) return String(value);
  if (typeof value === 'string') return wellFormed(value);
  if (!isTable(value)) return value;
  const entries = Object.entries(value).filter(([key]) => key !== '__proto__');
  return Object.fromEntries(entries.map(([key, part]) => [wellFormed(key), part]));
}

/** Leaves out the largest keys, until the rest fits. */
function fittingPartOf(table: Record<string, unknown>): { metadata: unknown; leftOut: string[] } {
  const sizes = Object.entries(table).map(([key, value]) => ({ key, bytes: jsonBytes(key) + jsonBytes(value) + 2 }));
  const leftOut = new Set<string>();
  let excess = jsonBytes(table) - metadataBytes;
  for (const { key, bytes } of sizes.sort((a, b) => b.bytes - a.bytes)) {
    if (excess <= 0) break;
    leftOut.add(key);
    excess -= bytes;
  }
  const metadata = Object.fromEntries(Object.entries(table).filter(([key]) => !leftOut.has(key)));
  return { metadata, leftOut: [...leftOut] };
}

/** As plain JSON: dates, and the numbers that JSON lacks, become text. `notes` says what did not fit. */
export function storableMetadata(given: unknown): { metadata: unknown; notes: string[] } {
  const [plain] = JSON.parse(JSON.stringify([given], plainPart)) as [unknown];
  if (plain === null || JSON.stringify(plain) === '{}') return { metadata: undefined, notes: [] };
  if (jsonBytes(plain) <= metadataBytes) return { metadata: plain, notes: [] };
  const fault = `its metadata has more than ${metadataBytes >> 10} KiB`;
  if (!isTable(plain)) return { metadata: undefined, notes: [`${fault}, and is left out`] };
  const { metadata, leftOut } = fittingPartOf(plain);
  return { metadata, notes: [`${fault}, so these keys are left out: ${abridged(leftOut.join(', '), 200)}`] };
}
