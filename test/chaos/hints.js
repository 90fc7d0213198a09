import { readFileSync } from 'node:fs';
import { join } from 'node:path';

/** Settings with which each API loses, repeats and delays its hints. */
export const withFaultyHints = (seed) => ({
  NODE_OPTIONS: `--import ${new URL(`faulty-hints.js?seed=${seed}`, import.meta.url).href}`,
});

/** How many hints met each fate. */
export function countHints({ folder }) {
  const logs = ['api', 'replica'].map((name) => readFileSync(join(folder, `${name}.log`), 'utf8')).join('');
  const counts = {};
  for (const [, fate] of logs.matchAll(/^\{"hint":"(.+)"}$/gm)) counts[fate] = (counts[fate] ?? 0) + 1;
  return counts;
}
