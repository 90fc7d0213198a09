/** `stored-data` replays each transition, and `system/states` drives them. This checks the tables and their page. */
import assert from 'node:assert/strict';
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { describe, test } from 'node:test';
import { hostLifecycle } from '../../dist/domain/fleet/states.js';
import { finalStatesOf } from '../../dist/domain/lifecycle.js';
import { episodeLifecycle } from '../../dist/domain/rl/episode-states.js';
import { rolloutLifecycle } from '../../dist/domain/rl/rollout-states.js';
import { sandboxLifecycle } from '../../dist/domain/sandbox/states.js';
import { repository } from '../support/processes.js';

const page = readFileSync(join(repository, 'docs/lifecycles.md'), 'utf8');
const code = (name) => `\`${name}\``;
const tableOf = (head, rows) =>
  [`| ${head.join(' | ')} |`, `|${'---|'.repeat(head.length)}`, ...rows.map((row) => `| ${row.join(' | ')} |`)].join(
    '\n',
  );

function markdownOf({ states, transitions }) {
  const stateRows = Object.entries(states).map(([state, meaning]) => [code(state), meaning]);
  const transitionRows = Object.entries(transitions).map(([event, { from, to, when }]) => [
    event,
    from.map(code).join(', '),
    code(to),
    when,
  ]);
  return `${tableOf(['State', 'Meaning'], stateRows)}\n\n${tableOf(['Transition', 'From', 'To', 'When'], transitionRows)}`;
}

function reachableFrom({ transitions }, first) {
  const reached = new Set([first]);
  for (const state of reached) {
    for (const { from, to } of Object.values(transitions)) {
      if (from.includes(state)) reached.add(to);
    }
  }
  return [...reached];
}

for (const [lifecycle, finalStates] of [
  [sandboxLifecycle, ['killed', 'failed']],
  [episodeLifecycle, ['closed', 'failed']],
  [rolloutLifecycle, ['completed', 'cancelled', 'failed']],
  [hostLifecycle, []],
]) {
  describe(`the ${lifecycle.name} table`, () => {
    const states = Object.keys(lifecycle.states);

    test('reaches every state from its first, and leaves all but the final ones', () => {
      assert.deepEqual(reachableFrom(lifecycle, states[0]).sort(), states.toSorted());
      assert.deepEqual([...finalStatesOf(lifecycle)], finalStates);
    });

    test('is what docs/lifecycles.md shows', () => {
      const markdown = markdownOf(lifecycle);
      assert.ok(
        page.includes(`\n\n${markdown}\n\n`) || page.endsWith(`\n\n${markdown}\n`),
        `The page must have:\n\n${markdown}\n`,
      );
    });
  });
}
