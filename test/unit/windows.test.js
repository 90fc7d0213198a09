import assert from 'node:assert/strict';
import { test } from 'node:test';
import { rlLimits } from '../../dist/domain/rl/limits.js';
import { lanesOf, numberOf, windowOf } from '../../dist/domain/rl/windows.js';
import { fc } from '../support/property.js';

test("a rollout's windows have each task once, and together no more than its concurrency", () => {
  const upTo = (max) => fc.oneof(fc.integer({ min: 1, max: 30 }), fc.integer({ min: 1, max }), fc.constant(max));
  const sizes = fc.record({
    taskCount: upTo(rlLimits.tasksPerRollout),
    concurrency: upTo(rlLimits.concurrency),
    buildConcurrency: upTo(rlLimits.buildConcurrency),
  });
  fc.assert(
    fc.property(sizes, (size) => {
      const lanes = lanesOf(size);
      const times = new Uint8Array(size.taskCount);
      let concurrency = 0;
      for (let lane = 0; lane < lanes; lane++) {
        concurrency += windowOf(size, lane).concurrency;
        for (let number = lane; windowOf(size, number); number += lanes) {
          const window = windowOf(size, number);
          assert.ok(
            window.taskCount <= rlLimits.tasksPerWindow && window.concurrency <= rlLimits.perWorkflow.concurrency,
          );
          assert.ok(numberOf(window.taskCount - 1, window.numbering) < size.taskCount);
          for (let at = 0; at < window.taskCount; at++) times[numberOf(at, window.numbering)]++;
        }
      }
      assert.ok(times.every((count) => count === 1));
      assert.equal(concurrency, Math.min(size.concurrency, lanes * rlLimits.perWorkflow.concurrency));
    }),
  );
});
