import assert from 'node:assert/strict';
import { setTimeout as sleep } from 'node:timers/promises';
import { Coppice, type Result } from 'coppice';
import { run, withLocal } from './harness.js';
import { type Row, timed } from './rows.js';

const groupSize = 8;
const concurrency = 2;
const minSetupMs = 30_000;
const burn = (loops: number): string => `for ((i = 0; i < ${loops}; i++)); do :; done`;

export const benchRollout = (): Promise<Row[]> =>
  withLocal({}, async (cluster) => {
    const coppice = new Coppice({ url: cluster.url, apiKey: cluster.options.apiKey });
    const probe = await cluster.create();
    await run(probe, burn(10_000));
    const loops = Math.ceil((100_000 * 1.2 * minSetupMs) / (await timed(() => run(probe, burn(100_000)))));
    await probe.kill();
    const task = {
      id: 'built',
      instruction: 'Copy built.',
      setup: `${burn(loops)}; echo $i > built`,
      solution: 'cp built copy',
      verify: 'cmp built copy',
    };
    const [added, stuck] = await coppice.addTasks([
      task,
      { id: 'stuck', instruction: '', solution: 'sleep 600', verify: 'true' },
    ]);
    assert.ok(added && stuck);

    const rate = async (groups: number, size: number) => {
      const results: Result[] = [];
      const ms = await timed(async () => {
        const rollout = await coppice.startRollout({
          tasks: Array(groups).fill(added),
          policy: { type: 'oracle' },
          groupSize: size,
          concurrency,
        });
        for await (const group of rollout.groups()) results.push(...group);
      });
      assert.deepEqual(
        results.map(({ reward }) => reward),
        Array(groups * size).fill(1),
      );
      return {
        perMinute: (60_000 * results.length) / ms,
        setupMs: Math.min(...results.map(({ timings }) => timings.setupMs)),
      };
    };
    const forked = await rate(concurrency, groupSize);
    const afresh = await rate(2 * concurrency, 1);

    const rollout = await coppice.startRollout({
      tasks: [stuck],
      policy: { type: 'oracle' },
      groupSize,
      concurrency: groupSize,
    });
    while (cluster.vms().filter(({ sandboxId }) => sandboxId).length < groupSize) await sleep(100);
    await sleep(5000);
    const cancelMs = await timed(async () => {
      await rollout.cancel();
      while (cluster.vms().length > 0) await sleep(20);
    });
    const setupMs = Math.min(forked.setupMs, afresh.setupMs);
    return [
      {
        measure: `episodes a minute in groups of ${groupSize}, against setting each up afresh`,
        figures: `${forked.perMinute.toFixed(1)} against ${afresh.perMinute.toFixed(1)}, ${concurrency} at a time`,
        target: { value: forked.perMinute / afresh.perMinute, atLeast: 4 },
      },
      {
        measure: 'seconds of the shortest set-up',
        figures: `${loops} turns of a loop`,
        target: { value: setupMs / 1000, atLeast: minSetupMs / 1000 },
      },
      {
        measure: `seconds from a cancellation until its ${groupSize} VMs are gone`,
        figures: 'each in a long command',
        target: { value: cancelMs / 1000, atMost: 10 },
      },
    ];
  });
