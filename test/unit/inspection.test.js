/** What looking into episodes works out without a guest. */
import assert from 'node:assert/strict';
import { rmSync } from 'node:fs';
import { test } from 'node:test';
import { setImmediate } from 'node:timers/promises';
import { sortedPageOf } from '../../dist/api/paging.js';
import { duration } from '../../dist/cli/flags.js';
import { plainJson, plainLines } from '../../dist/cli/output.js';
import { findChanges } from '../../dist/domain/rl/file-changes.js';
import { checkpointAt, keptUntilOf } from '../../dist/domain/rl/keeping.js';
import { Schedule } from '../../dist/domain/rl/schedule.js';
import { compare, reportOf } from '../../dist/domain/rl/summaries.js';
import { Catalog } from '../../dist/storage/catalog/catalog.js';
import { collectGarbage } from '../../dist/storage/collection/collector.js';
import { RlCatalog } from '../../dist/storage/rl/rl-catalog.js';
import { FolderStore } from '../../dist/storage/stores/folder-store.js';
import { scratchFolder } from '../support/processes.js';
import { fc } from '../support/property.js';

test('a missing checkpoint names the nearest, and says if it has expired', () => {
  const at = (...steps) => steps.map((step) => ({ step }));
  assert.throws(() => checkpointAt(at(0, 4, 8), 7), {
    message: 'Step 7 has no checkpoint. The nearest step that has one is 8',
  });
  const full = at(0, ...Array.from({ length: 199 }, (_, index) => 100 + index));
  assert.throws(() => checkpointAt(full, 70), { message: /^The checkpoint of step 70 has expired.* has one is 100$/ });
});

test('`failed` keeps all but an episode whose own last step has passed', () => {
  const isKept = (keep, grade, more) =>
    keptUntilOf({ keep }, { nextIndex: 3, rolloutId: null, reason: null, grade, ...more }) !== undefined;
  const passed = { step: 3, reward: 1 };
  assert.deepEqual(
    [undefined, 'none', 'failed', 'all'].map((keep) => isKept(keep, passed)),
    [false, false, false, true],
  );
  for (const grade of [null, { step: 3, reward: null }, { step: 3, reward: 0.9 }, { step: 2, reward: 1 }]) {
    assert.ok(isKept('failed', grade));
  }
  assert.ok(isKept('failed', passed, { policy: 'chat', reason: 'It was cancelled' }));
});

test('kept checkpoints are roots until their time, and a damaged record stops collection only until then', async (t) => {
  const folder = scratchFolder();
  t.after(() => rmSync(folder, { recursive: true }));
  const store = new FolderStore(folder);
  const { kept } = new RlCatalog(store);
  const inMs = (ms) => new Date(Date.now() + ms).toISOString();
  for (const [episodeId, ms] of [
    ['past', -1],
    ['future', 60_000],
  ]) {
    const plan = { environment: { snapshot: { snapshotId: 'template' } } };
    const state = {
      view: { episodeId, rolloutId: null },
      plan,
      checkpoints: [{ step: 0, snapshot: { snapshotId: episodeId } }],
    };
    await kept.put({ keptUntil: inMs(ms), state });
  }
  const catalog = new Catalog(store);
  const collect = () => collectGarbage(catalog, { graceMs: 0 });
  await collect();
  assert.deepEqual(await kept.records.ids(), ['-/future']);

  await store.put('rl/kept/-/future', Buffer.from('damaged'));
  const dated = (ms) =>
    t.mock.method(catalog.rl.episodes, 'getIfReadable', async () => ({ view: { keptUntil: inMs(ms) } }));
  dated(60_000);
  await assert.rejects(collect(), /rl\/kept\/-\/future is damaged/);
  dated(-1);
  await collect();
  assert.deepEqual(await kept.records.ids(), []);
});

test('two lists of files differ in just the files that differ, whatever their names', async () => {
  const name = fc.string({ unit: 'grapheme', minLength: 1 }).map((text) => `/${text.replaceAll('\0', '\n')}`);
  const files = fc.uniqueArray(fc.tuple(name, fc.nat(2), fc.nat(2)), { selector: ([path]) => path });
  const census = (all, side) =>
    Buffer.from(all.map((file) => (file[side] === 0 ? '' : `100644 0 0 5 a.b.${file[side]} ${file[0]}\0`)).join(''));
  const changeOf = (before, after) => (before === 0 ? 'added' : (['removed'][after] ?? 'changed'));
  await fc.assert(
    fc.asyncProperty(files, async (all) => {
      const expected = all.flatMap(([path, before, after]) =>
        before === after ? [] : `${changeOf(before, after)} ${path}`,
      );
      const found = await findChanges(census(all, 1), census(all, 2));
      assert.deepEqual(found.files.map(({ change, path }) => `${change} ${path}`).sort(), expected.sort());
    }),
  );
});

test('a comparison of long lists lets other work have turns, and keeps the shallowest changes', async () => {
  const paths = [...Array.from({ length: 20_000 }, (_, at) => `/deep/down/${at}`), '/top'];
  const comparing = findChanges(Buffer.of(), Buffer.from(paths.map((path) => `100644 0 0 5 a ${path}\0`).join('')));
  assert.equal(await Promise.race([comparing, setImmediate('a turn')]), 'a turn');
  const { files, omitted } = await comparing;
  assert.deepEqual([files[0].path, files.length, omitted], ['/top', 2000, 18_001]);
});

test('the pages of a sorted list hold each item once, in order', () => {
  fc.assert(
    fc.property(
      fc.array(fc.integer({ min: -3, max: 12 })),
      fc.integer({ min: 1, max: 5 }),
      fc.boolean(),
      (values, limit, isRising) => {
        const items = values.map((value, index) => [value, index]);
        const paging = { limit, order: isRising ? 'asc' : 'desc', nextToken: '' };
        const reply = { header: (_, token) => (paging.next = token) };
        const seen = [];
        while (paging.nextToken !== undefined) {
          paging.next = undefined;
          seen.push(...sortedPageOf(reply, items, (item) => item, paging));
          paging.nextToken = paging.next;
        }
        const rising = items.toSorted(([a], [b]) => a - b);
        assert.deepEqual(seen, isRising ? rising : rising.toReversed());
      },
    ),
  );
  assert.throws(() => sortedPageOf({}, [], () => [], { limit: 1, nextToken: 'e30' }), /nextToken is not valid/);
});

test('groups of several sizes are each published whole, and each ended episode is counted meanwhile', () => {
  fc.assert(
    fc.property(
      fc.array(fc.integer({ min: 1, max: 4 }), { minLength: 1 }),
      fc.infiniteStream(fc.nat()),
      (groupSizes, picks) => {
        const shape = { tasks: groupSizes.map(String), groupSize: 4, groupSizes, concurrency: 3, attempts: 1 };
        const schedule = new Schedule('r', shape);
        const sizes = [];
        let ended = 0;
        while (!schedule.isFinished) {
          schedule.take(9);
          const job = schedule.state.running[picks.next().value % schedule.state.running.length];
          schedule.note(job, false);
          if (job.member !== undefined) ended++;
          for (const { group, members } of schedule.takeFinished(9, false)) sizes[group] = members.length;
          assert.equal(
            sizes.reduce((sum, size) => sum + size, 0) + schedule.underWay.flatMap((group) => group.ended).length,
            ended,
          );
        }
        assert.deepEqual(sizes, groupSizes);
      },
    ),
  );
});

test('a missing reward is no 0 in a report or a comparison', () => {
  const episodesOf = (byTask) =>
    Object.entries(byTask).flatMap(([task, rewards], group) =>
      rewards.map((reward) => ({ task, group, reward, warning: null })),
    );
  const a = episodesOf({ flat: [0, 0, null], mixed: [0, 1], lone: [1, null], broken: [null, null] });
  const { rewards, withoutReward, groups, groupsWithNoSpread } = reportOf(a, []);
  assert.deepEqual(
    [rewards.map(({ episodes }) => episodes), withoutReward, groups, groupsWithNoSpread],
    [[3, 2], 4, 4, 1],
  );
  const { tasks, shared } = compare(a, episodesOf({ flat: [1], mixed: [0], lone: [1], broken: [1] }));
  assert.deepEqual(
    tasks.map(({ task, difference }) => `${task} ${difference}`),
    ['mixed -0.5', 'lone 0', 'flat 1', 'broken null'],
  );
  assert.deepEqual(shared, { better: 1, worse: 1, same: 1, a: 0.5, b: 2 / 3 });
});

test("nothing that a guest prints can steer a terminal, and JSON's values stay as they are", () => {
  const piece = fc.oneof(
    fc.constantFrom('\x1b', '[', ']', '2J', '\x07', '\x9b', '\r', '\n', '\u202e', '\b'),
    fc.string(),
  );
  fc.assert(
    fc.property(fc.array(piece), (pieces) => {
      const text = pieces.join('');
      assert.doesNotMatch(plainLines(text).join('') + plainJson(text), /\p{Cc}|\u202e/u);
      assert.equal(JSON.parse(plainJson(text)), text);
    }),
  );
  assert.deepEqual(plainLines('\x1b[1;31ma\x1b[0m\tb\r\nc\n'), ['a\tb', 'c']);
});

test('a time is read as people type it', () => {
  assert.deepEqual(['90', '90s', '1.5H', ' 3 d'].map(duration), [90, 90, 5400, 259_200]);
  for (const text of ['', '0', '-1d', '3w', '1h30m']) assert.throws(() => duration(text), /such as 90s/);
});
