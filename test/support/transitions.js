import assert from 'node:assert/strict';
import { existsSync, readFileSync } from 'node:fs';
import { strayTransition } from '../../dist/workers/observers.js';

/** The lines of a control worker's log that tell of a transition which no table of states has. */
export function strayTransitionsIn(logFile) {
  const lines = existsSync(logFile) ? readFileSync(logFile, 'utf8').split('\n') : [];
  return lines.filter((line) => line.includes(strayTransition));
}

export const requireNone = (strays) => assert.deepEqual(strays, [], 'Add these to a states.ts, or mend the workflow');
