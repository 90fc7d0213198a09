/** A cluster of the first release becomes one of this, a process at a time, as docs/upgrades.md says. */
import assert from 'node:assert/strict';
import { appendFileSync } from 'node:fs';
import { join } from 'node:path';
import { test } from 'node:test';
import { assertNothingLeaked } from '../chaos/leaks.js';
import { Rollouts } from '../chaos/rollouts.js';
import { Workload } from '../chaos/workload.js';
import { watchForLiveCopies } from '../support/copies.js';
import { Fleet } from '../support/fleet.js';
import { coppiceCommand } from '../support/processes.js';
import { seed, seededRandom } from '../support/property.js';
import { findSeaweed, withoutSeaweed } from '../support/tools.js';
import { sleep, until } from '../support/wait.js';
import { firstRelease } from './upgrade.tools.js';

const operationsPerStage = 12;

test('no sandbox or episode is lost or rolled back', { skip: !findSeaweed() && withoutSeaweed }, async (t) => {
  const settings = { COPPICE_BASE_MEMORY_MB: '256', COPPICE_DRAIN_SECONDS: '300', COPPICE_GC_GRACE_SECONDS: '3' };
  const fleet = await Fleet.start(settings, { command: [process.execPath, join(firstRelease, 'dist/cli/main.js')] });
  t.after(() => fleet.destroy());
  fleet.start('second-worker');
  await Promise.all([fleet.addMachine(), fleet.addMachine()]);
  const log = (line) => appendFileSync(join(fleet.folder, 'load.log'), `${new Date().toISOString()} ${line}\n`);
  const workload = new Workload(fleet, seededRandom(seed), log);
  const rollouts = await Rollouts.start(fleet, log, [{ checkpointSeconds: 1 }]);
  t.after(() => rollouts.stop());
  const stopWatching = watchForLiveCopies(fleet.machines);

  let isOver = false;
  const keep = async (work) => {
    while (!isOver) if ((await work()) === false) await sleep(200);
  };
  const load = Promise.all([keep(() => workload.step()), keep(() => workload.step()), keep(() => rollouts.runOne())]);

  const restart = (name) => async () => {
    await fleet.children[name].kill('SIGTERM');
    fleet.start(name);
    await fleet.children[name].awaitOutput(/"(listening|polling)"/);
  };
  const upgradeHost = (machine) => async () => {
    const { status, stderr } = await machine.supervisor.kill('SIGTERM');
    assert.equal(status, 0, stderr);
    log(stderr);
    machine.command = coppiceCommand;
    await machine.start();
  };
  const stages = [
    ['the first release', () => (fleet.command = coppiceCommand)],
    ...['worker', 'second-worker', 'api', 'replica'].map((name) => [name, restart(name)]),
    ...fleet.machines.map((machine) => [machine.hostId, upgradeHost(machine)]),
  ];
  const upgrade = async () => {
    for (const [name, begin] of stages) {
      log(`STAGE ${name}`);
      await begin();
      const wanted = {
        calls: workload.counts.acknowledged + operationsPerStage,
        turns: rollouts.chat.requests.length + 4,
      };
      const hasWorked = () =>
        workload.counts.acknowledged >= wanted.calls && rollouts.chat.requests.length >= wanted.turns;
      await until(`sandboxes and episodes go on after ${name}`, hasWorked, 300_000);
    }
  };
  await Promise.all([upgrade().finally(() => (isOver = true)), load]);

  for (const tracked of workload.sandboxes) await until('it answers', () => workload.read(tracked));
  t.diagnostic(JSON.stringify({ ...workload.counts, ...rollouts.counts }));
  assert.deepEqual([...workload.violations, ...rollouts.violations, ...rollouts.causes, ...stopWatching()], []);
  const { recoveriesSeen, failedWithoutCheckpoint } = workload.counts;
  assert.deepEqual([recoveriesSeen, failedWithoutCheckpoint, rollouts.counts.attemptsRepeated], [0, 0, 0]);
  await rollouts.removeAll();
  await assertNothingLeaked(fleet);
});
