/** A rollout of 5,000 simulated episodes, during which 20 of 200 hosts die at once. */
import assert from 'node:assert/strict';
import { readFileSync } from 'node:fs';
import { setTimeout as sleep } from 'node:timers/promises';
import { Coppice, type Result } from '../dist/client/index.js';
import type { Row } from './rows.js';
import { scaled, type Simulation, withSimulation } from './simulation.js';

const groupSize = 8;
/** More builds than one workflow takes, so the rollout has two windows. More episodes would only queue for the processors. */
const atOnce = { concurrency: 240, buildConcurrency: 128 };

function processorSecondsOf({ children }: Simulation, name: string): number {
  const fields = readFileSync(`/proc/${children[name]?.process.pid ?? ''}/stat`, 'utf8').split(' ');
  // Its own time and the kernel's, in hundredths of a second.
  return (Number(fields[13]) + Number(fields[14])) / 100;
}

export const benchOutage = (): Promise<Row[]> =>
  withSimulation({ COPPICE_STORE: 'folder', COPPICE_TIME_SCALE: '12' }, async (fleet) => {
    fleet.reconciles = false;
    await fleet.growTo(Math.max(10, scaled(200)));
    const coppice = new Coppice({ url: fleet.url, apiKey: fleet.options.apiKey });
    const task = { instruction: 'Do it.', verify: 'true', solution: 'true' };
    const tasks = Array.from({ length: scaled(5000 / groupSize) }, (_, at) => ({ ...task, id: `task-${at}` }));
    const total = tasks.length * groupSize;
    const requestsBefore = await fleet.storeRequests(/area="(?!hosts)/);
    const rollout = await coppice.startRollout({ tasks, policy: { type: 'oracle' }, groupSize, ...atOnce });

    const results: Result[] = [];
    const following = (async () => {
      for await (const group of rollout.groups()) {
        if (results.push(...group) % (50 * groupSize) === 0) console.error(`${results.length} of ${total} episodes`);
      }
    })();
    while (results.length < total / 5) await Promise.race([sleep(200), following]);
    const busiest = fleet.liveHosts.toSorted((a, b) => b.sandboxes.size - a.sandboxes.size);
    const victims = busiest.slice(0, busiest.length / 10);
    const lostSandboxes = victims.reduce((sum, { sandboxes }) => sum + sandboxes.size, 0);
    await Promise.all(victims.map((host) => host.stop()));
    await following;

    const { state, progress } = await rollout.describe();
    assert.deepEqual([state, progress.finished], ['completed', total]);
    assert.ok(lostSandboxes > 0);
    const places = new Set(results.map(({ group, member }) => `${group} ${member}`));
    const misplaced = results.filter(({ task: name, group }) => name !== `task-${group}`).length;
    const rewarded = results.filter(({ reward }) => reward === 1).length;
    const requests = (await fleet.storeRequests(/area="(?!hosts)/)) - requestsBefore;
    const [worker = NaN, temporal = NaN] = ['worker', 'temporal'].map((name) => processorSecondsOf(fleet, name));
    let events = 0;
    for await (const { historyLength, type } of fleet.temporal.workflow.list()) {
      if (type !== 'watchHost') events += historyLength;
    }
    const losses = `${victims.length} of ${busiest.length} hosts died, with ${lostSandboxes} sandboxes`;
    return [
      {
        measure: `Of ${total} episodes, those reported twice, never, or for another task`,
        figures: `${results.length} results; ${losses}`,
        target: { value: total - places.size + (results.length - places.size) + misplaced, atMost: 0 },
      },
      {
        measure: 'Those without their reward',
        figures: `${progress.retries} were tried again`,
        target: { value: total - rewarded, atMost: 0 },
      },
      {
        measure: 'An episode of one step, with its two sandboxes and its share of the set-up and the rollout',
        figures: `${Math.round(events / total)} events and ${Math.round(requests / total)} store requests`,
      },
      {
        measure: "Events for each second of a processor's time",
        figures: `${Math.round(events / worker)} in the control worker, and ${Math.round(events / temporal)} in Temporal`,
      },
    ];
  });
