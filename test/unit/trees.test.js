import assert from 'node:assert/strict';
import { test } from 'node:test';
import { firstSchedule, Schedule } from '../../dist/domain/rl/schedule.js';
import { lineageOf, nodesOf } from '../../dist/domain/rl/tree-shape.js';
import { turnId } from '../../dist/storage/rl/step-store.js';
import { fc } from '../support/property.js';

const upTo = (max) => fc.integer({ min: 1, max });

test('a tree gives each leaf one result, and starts it only from a leaf that has ended, whatever fails', () => {
  const shapes = fc.record({
    tasks: fc.array(fc.constant('t'), { minLength: 1, maxLength: 3 }),
    groupSize: fc.integer({ min: 4, max: 12 }),
    concurrency: upTo(5),
    buildConcurrency: fc.constant(1),
    attempts: upTo(3),
    tree: fc.record({ roots: upTo(3), rounds: upTo(4), fanOut: upTo(3) }),
  });
  fc.assert(
    fc.property(shapes, fc.infiniteStream(fc.nat(99)), (shape, dice) => {
      const started = new Set();
      const ended = new Set();
      const rounds = new Set();
      const results = [];
      let schedule = new Schedule('r', shape, firstSchedule(shape.tasks.length, []));
      while (!schedule.isFinished) {
        for (const job of schedule.take(9)) {
          assert.notEqual(started.size, started.add(job.workflowId).size);
          if (job.member >= shape.tree.roots) assert.ok(ended.has(`episode-${schedule.startOf(job).episode}`));
        }
        const { running } = schedule.state;
        assert.ok(running.length > 0 && running.length <= shape.concurrency);
        const job = running[dice.next().value % running.length];
        const growth = schedule.growthOf(job);
        const luck = dice.next().value;
        const starts = growth && Array.from({ length: growth.count }, () => [luck % growth.episodeIds.length, 1]);
        if (growth) rounds.add(`${job.group} ${growth.episodeIds.length}`);
        const outcome = luck < 20 ? { error: 'failed', mayRetry: luck > 5 } : { starts };
        for (let repeat = 0; repeat < 2; repeat++) schedule.note({ workflowId: job.workflowId, ...outcome }, false);
        ended.add(job.workflowId);
        for (const { group, members } of schedule.takeFinished(9, false)) {
          results.push(...members.map(({ member }) => group * shape.groupSize + member));
        }
        schedule = new Schedule('r', shape, JSON.parse(JSON.stringify(schedule.state)));
      }
      assert.ok(rounds.size <= shape.tasks.length * shape.tree.rounds);
      assert.deepEqual(
        results.sort((a, b) => a - b),
        [...Array(shape.tasks.length * shape.groupSize).keys()],
      );
    }),
  );
});

test("a leaf's lineage and nodes agree with the steps that it shares, through recoveries too", () => {
  const growths = fc.record({
    parent: fc.nat(),
    step: fc.nat(),
    more: upTo(4),
    back: fc.option(fc.nat()),
    reward: fc.option(fc.nat(3)),
  });
  const from = (segments, step, episodeId, nonce) => [
    ...segments.filter((each) => each.from < step),
    { episodeId, nonce, from: step },
  ];
  const idsOf = ({ path }) => Array.from({ length: path.length }, (_, index) => turnId(path, index));
  const sharedBy = (a, b) => idsOf(a).filter((id) => idsOf(b).includes(id)).length;
  fc.assert(
    fc.property(fc.array(growths, { minLength: 1 }), (all) => {
      const leaves = [];
      for (const [at, { parent, step: wanted, more, back, reward }] of all.entries()) {
        const { path = { segments: [], length: 1 } } = leaves[parent % at] ?? {};
        const step = wanted % path.length;
        const episode = `e${at}`;
        const first = from(path.segments, step, episode, 'a');
        const segments = back === null ? first : from(first, back % (step + more), episode, 'b');
        leaves.push({ episode, reward, path: { segments, length: step + more } });
      }
      for (const leaf of leaves) {
        const owners = [...idsOf(leaf).map((id) => id.split('/')[0]), leaf.episode];
        const changes = owners.flatMap((episode, at) =>
          (owners[at + 1] ?? episode) === episode ? [] : { episode, step: at + 1 },
        );
        assert.deepEqual(lineageOf(leaf.path), changes);

        const steps = leaves.filter((other) => other !== leaf).map((other) => sharedBy(leaf, other));
        const nodes = [...new Set(steps)]
          .filter(Boolean)
          .sort((a, b) => a - b)
          .map((step) => {
            const below = leaves.filter((other) => sharedBy(leaf, other) >= step);
            const rewards = below.flatMap(({ reward }) => reward ?? []);
            const meanReward = rewards.length > 0 ? rewards.reduce((a, b) => a + b) / rewards.length : null;
            return { episode: owners[step - 1], step, leaves: below.length, meanReward };
          });
        assert.deepEqual(nodesOf(leaves, leaf), nodes);
      }
    }),
  );
});
