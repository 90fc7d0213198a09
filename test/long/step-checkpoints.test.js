/** The checkpoints that an episode's steps take, on hosts that share only Temporal and a real S3 server. */
import assert from 'node:assert/strict';
import { existsSync, mkdirSync, readdirSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { after, afterEach, before, describe, test } from 'node:test';
import { rlLimits } from '../../dist/domain/rl/limits.js';
import { assertBranchAt, assertCounted, count, countingTask, upTo } from '../support/checkpoint-scenario.js';
import { sh } from '../support/client.js';
import { Fleet } from '../support/fleet.js';
import { coppiceCommand, runToEnd, signalIfAlive } from '../support/processes.js';
import { allResults, rlClient } from '../support/rl.js';
import { findSeaweed, withoutSeaweed } from '../support/tools.js';
import { until } from '../support/wait.js';

describe('checkpoints after steps', { skip: !findSeaweed() && withoutSeaweed }, () => {
  let fleet;
  let coppice;
  let crashPoints;
  before(async () => {
    fleet = await Fleet.start({ COPPICE_GC_GRACE_SECONDS: '0' });
    crashPoints = join(fleet.folder, 'crash-points');
    mkdirSync(crashPoints);
    await fleet.addMachine({ COPPICE_CRASH_POINTS: crashPoints });
    coppice = rlClient(fleet);
  });
  afterEach(() => {
    fleet.s3.denied = undefined;
  });
  after(() => fleet?.destroy());

  const reset = (options) => coppice.reset(countingTask, { checkpointEvery: 1, idleSeconds: 0, ...options });
  const listed = async (episode) => (await episode.describe()).checkpoints;
  const pinsOf = ({ episodeId }, { paths } = fleet.machines[0]) =>
    readdirSync(paths.pins).filter((name) => name.startsWith(`step-${episodeId}-`));
  const storedSteps = async (sandboxId) =>
    (await fleet.catalog.store.list('manifests/'))
      .flatMap(({ key }) => new RegExp(`/${sandboxId}e\\d+t(\\d+)$`).exec(key)?.[1] ?? [])
      .map(Number)
      .sort((a, b) => a - b);
  const untilStored = (sandboxId, step) =>
    until(`step ${step} is in the store`, async () => (await storedSteps(sandboxId)).includes(step));

  function killVm(sandboxId) {
    const vms = fleet.machines.flatMap((machine) => machine.vms());
    for (const { pid } of vms.filter((vm) => vm.sandboxId === sandboxId)) signalIfAlive(pid);
  }

  test('the options say which steps take one', async () => {
    for (const [options, expected] of [
      [{ checkpointEvery: undefined }, [0, 1, 2, 3]],
      [{ checkpointEvery: 2 }, [0, 2]],
      [{ checkpointEvery: 0 }, [0]],
      [{ checkpointEvery: undefined, checkpointSeconds: 0 }, [0]],
      [{ checkpointEvery: 3, checkpointSeconds: 0 }, [0, 3]],
    ]) {
      const episode = await reset(options);
      for (const number of upTo(3)) await count(episode, number);
      assert.deepEqual(await listed(episode), expected, JSON.stringify(options));
      if (!expected.includes(1)) {
        await assert.rejects(episode.grade(1), {
          status: 409,
          message: /Step 1 has no checkpoint. The nearest step that has one is 0/,
        });
      }
      await assert.rejects(episode.grade(4), { status: 400, message: /step must be/ });
      await episode.close();
    }
    for (const checkpointEvery of [-1, 1.5, '1', rlLimits.steps + 1]) {
      await assert.rejects(reset({ checkpointEvery }), { status: 400, message: /checkpointEvery/ });
    }
  });

  test('a worker that dies between a step and the end of its checkpoint runs nothing twice, and takes it', async () => {
    const episode = await reset();
    const points = ['capture-begun', 'capture-frozen', 'capture-taken', 'capture-restored', 'capture-done'];
    for (const [at, point] of points.entries()) {
      const pid = fleet.machines[0].pidOf('host');
      writeFileSync(join(crashPoints, point), '');
      const result = await count(episode, at + 1);
      await until(`the worker died at ${point}`, () => !existsSync(join(crashPoints, point)));
      await until('it is restarted', () => (fleet.machines[0].pidOf('host') ?? pid) !== pid);
      const repeat = { index: at, command: result.command };
      assert.deepEqual(await fleet.call('POST', `/coppice/v1/episodes/${episode.episodeId}/steps`, repeat), result);
    }
    await assertCounted(episode, upTo(5));
    const { checkpoints, sandboxId, generation } = await episode.describe();
    assert.deepEqual([checkpoints, generation], [upTo(6, 0), 0]);
    for (const step of upTo(5)) await assertBranchAt(episode, step);
    await untilStored(sandboxId, 6);
    assert.deepEqual(await storedSteps(sandboxId), upTo(6));
    await episode.close();
  });

  test('so does one that dies with the step stored, and no trace yet of its checkpoint', async () => {
    const [{ supervisor, paths }] = fleet.machines;
    const episode = await reset();
    const { sandboxId } = await episode.describe();
    writeFileSync(join(crashPoints, 'capture-begun'), '');
    // Keeps the next worker from starting until the capture's entry has been taken away.
    supervisor.process.kill('SIGSTOP');
    const counting = count(episode, 1);
    try {
      await until('the worker has died', () => fleet.machines[0].pidOf('host') === undefined);
      rmSync(join(paths.journal, `${sandboxId}.step`));
    } finally {
      supervisor.process.kill('SIGCONT');
    }
    await counting;
    await assertCounted(episode, [1]);
    await assertBranchAt(episode, 1);
    await episode.close();
  });

  test('`coppice rollout` passes its flag on to the episodes', async () => {
    const [file, out] = ['tasks.jsonl', 'results.jsonl'].map((name) => join(fleet.folder, name));
    writeFileSync(file, JSON.stringify({ ...countingTask, solution: 'true' }));
    const flags = ['--policy', 'oracle', '--checkpoint-every', '7', '--out', out];
    const { status, stderr } = await runToEnd([...coppiceCommand, 'rollout', file, ...flags], fleet.variables);
    assert.equal(status, 0, stderr);
    const workflowId = `episode-${JSON.parse(readFileSync(out, 'utf8')).episode}`;
    const { events } = await fleet.withTemporal(({ workflow }) => workflow.getHandle(workflowId).fetchHistory());
    const [input] = events[0].workflowExecutionStartedEventAttributes.input.payloads;
    assert.equal(JSON.parse(Buffer.from(input.data).toString()).reset.checkpointEvery, 7);
  });

  test("they leave the sandbox's own captures alone, and a lost VM loses no step", async () => {
    const episode = await reset();
    const { sandboxId } = await episode.describe();
    const sandbox = await fleet.connect(sandboxId);
    await count(episode, 1);
    const [[child]] = await Promise.all([fleet.fork(sandbox), count(episode, 2)]);
    assert.match(await sh(child, 'echo $(cat log)'), /^1( 2)?$/);
    await child.kill();
    await sandbox.pause();
    const { checkpoint } = await fleet.record(sandbox);
    await count(episode, 3);
    await count(episode, 4);
    assert.equal((await fleet.record(sandbox, 'durable')).checkpoint.snapshotId, checkpoint.snapshotId);
    await untilStored(sandboxId, 4);
    assert.equal((await fleet.catalog.checkpoints.get(sandboxId)).snapshotId, checkpoint.snapshotId);

    fleet.s3.denied = 'manifests/';
    await count(episode, 5);
    killVm(sandboxId);
    await assert.rejects(count(episode, 6), { status: 409, position: { generation: 1, nextIndex: 5 } });
    assert.deepEqual(await listed(episode), upTo(5, 0));
    await assertCounted(episode, upTo(5));
    await assertBranchAt(episode, 3);
    await episode.close();
  });

  test("a rollout's episode that goes back to its last step does not act again", async () => {
    const solution = 'touch begun; until test -e go; do sleep 0.2; done; echo 1 >> log; echo 2 >> log';
    const rollout = await coppice.startRollout({
      tasks: await coppice.addTasks([{ ...countingTask, solution }]),
      policy: { type: 'oracle' },
      episode: { checkpointEvery: 1, idleSeconds: 0 },
    });
    const agents = () =>
      fleet.call(
        'GET',
        `/v2/sandboxes?metadata=${encodeURIComponent(`coppice.rolloutId=${rollout.rolloutId}&coppice.role=agent`)}`,
      );
    const { sandboxID, metadata } = await until('its agent has a sandbox', async () => (await agents())[0]);
    const episode = await coppice.episode(metadata['coppice.episodeId']);
    const sandbox = await fleet.connect(sandboxID);
    await until('its step has begun', () => sandbox.files.exists('begun'));
    // So that it stands still between its step and its grading.
    await rollout.pause();
    await sandbox.files.write('go', '');
    await until('its step is done', async () => (await episode.describe()).nextIndex === 1);
    killVm(sandboxID);
    await rollout.resume();
    const [{ reward, steps }] = await allResults(rollout);
    assert.deepEqual([reward, steps, (await episode.describe()).generation], [1, 1, 1]);
  });

  test('a job that brings the guest down dooms the checkpoints after it, and the agent gets a try without it', async () => {
    const job = '(until test -e go; do sleep 0.2; done; echo c | sudo tee /proc/sysrq-trigger) > /dev/null 2>&1 &';
    const episode = await reset({ agentErrorReward: -1 });
    const fall = () => episode.step('touch go; sleep 600');
    await episode.step(job);
    await count(episode, 1);
    await assert.rejects(fall(), { status: 409, position: { generation: 1, nextIndex: 2 } });
    await assert.rejects(fall(), { status: 409, position: { generation: 2, nextIndex: 0 } });
    await episode.step('touch go; sleep 1');
    for (const number of upTo(2)) await count(episode, number);
    assert.equal((await episode.grade()).reward, 1);

    await episode.step(`rm go; ${job}`);
    await assert.rejects(fall(), { message: /went down 3 times/ });
    const { grade } = await until('it has closed', async () => {
      const view = await episode.describe();
      return view.state === 'closed' && view;
    });
    assert.deepEqual([grade.outcome, grade.reward, grade.step], ['agent_error', -1, 5]);
  });

  test('many checkpoints of one step push no other step off a full list', async () => {
    const episode = await reset();
    for (const number of upTo(2)) await count(episode, number);
    for (let taken = 0; taken < rlLimits.checkpoints; taken++) await episode.checkpoint();
    assert.deepEqual(await listed(episode), [0, 1, 2]);
    await assertBranchAt(episode, 1);
    await episode.close();
  });

  test('a step on a full disk stands, and is not listed', async () => {
    const episode = await reset({ checkpointSeconds: 0 });
    await count(episode, 1);
    await untilStored((await episode.describe()).sandboxId, 1);
    await fleet.machines[0].setDiskFull(true);
    try {
      assert.equal((await count(episode, 2)).exitCode, 0);
    } finally {
      await fleet.machines[0].setDiskFull(false);
    }
    await count(episode, 3);
    assert.deepEqual(await listed(episode), [0, 1, 3]);
    await assertBranchAt(episode, 3);
    await episode.close();
  });

  test('a store that takes none gets a bounded backlog, and all of it afterwards', async () => {
    const { perSandbox } = rlLimits.unsavedStepCheckpoints;
    const episode = await reset({ checkpointSeconds: 0 });
    fleet.s3.denied = 'manifests/';
    for (const number of upTo(perSandbox + 3)) await count(episode, number);
    const { checkpoints, sandboxId } = await episode.describe();
    assert.deepEqual(checkpoints, upTo(perSandbox, 0));
    fleet.s3.denied = undefined;
    await until('all are stored', async () => (await storedSteps(sandboxId)).length === perSandbox, 300_000);
    await assertCounted(episode, upTo(perSandbox + 3));
    assert.equal((await listed(episode)).at(-1), perSandbox + 4);
    await episode.close();
    await until('its pins are gone', () => pinsOf(episode).length === 0);
  });

  test("after a host's loss the saved ones serve another host, outlast a collection, and go with the episode", async () => {
    const [lost] = fleet.machines;
    const episode = await reset({ checkpointSeconds: 0 });
    const { sandboxId } = await episode.describe();
    for (const number of upTo(3)) await count(episode, number);
    await untilStored(sandboxId, 3);
    assert.equal(pinsOf(episode).length, 3);
    // Step 4 never reaches the store, though a checkpoint that is asked for after step 5 does.
    fleet.s3.denied = `manifests/${sandboxId}`;
    for (const number of [4, 5]) await count(episode, number);
    await episode.checkpoint('durable');
    await count(episode, 6);

    await fleet.addMachine();
    await lost.powerOff({ wipe: true });
    await until('it is lost', async () => (await fleet.hostStates())[lost.hostId] === 'lost', 120_000);
    // As when it comes back with an empty disk: from here on, only holds keep the checkpoints.
    await fleet.catalog.fleet.roots.delete(lost.hostId);
    await fleet.call('POST', '/coppice/v1/gc');
    await assert.rejects(count(episode, 7), { status: 409, position: { generation: 1, nextIndex: 5 } });
    assert.deepEqual(await listed(episode), [0, 1, 2, 3, 5]);
    await assertCounted(episode, upTo(5));
    await assertBranchAt(episode, 1);
    assert.equal((await episode.grade(2)).reward, 1);

    await episode.close();
    await until('they are collected', async () => {
      await fleet.call('POST', '/coppice/v1/gc');
      return (await storedSteps(sandboxId)).length === 0;
    });
    assert.deepEqual(await fleet.catalog.rl.holds.ids(), []);
  });
});
