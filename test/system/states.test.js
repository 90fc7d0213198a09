/**
 * The tables of states, against the running product. Every test cluster fails its test if one of its workflows makes a
 * transition that its table lacks, so here calls are made to overlap in as many ways as possible.
 */
import assert from 'node:assert/strict';
import { randomUUID } from 'node:crypto';
import { rmSync } from 'node:fs';
import { join } from 'node:path';
import { after, afterEach, before, describe, test } from 'node:test';
import { problemOf } from '../../dist/domain/errors.js';
import { hostLifecycle } from '../../dist/domain/fleet/states.js';
import { randomId } from '../../dist/domain/keys.js';
import { controlQueue } from '../../dist/domain/temporal/names.js';
import { targetOfName } from '../../dist/storage/catalog/templates.js';
import { seed, seededRandom } from '../support/property.js';
import { allResults, rlClient } from '../support/rl.js';
import { StandInFleet } from '../support/stand-in-fleet.js';
import { standInWork } from '../support/stand-in-work.js';
import { findSeaweed, withoutSeaweed } from '../support/tools.js';
import { sleep, until } from '../support/wait.js';

const rounds = Number(process.env.STATES_ROUNDS ?? 2);
const callers = 4;
const callsEach = 12;

describe(`states, with seed ${seed}`, { skip: !findSeaweed() && withoutSeaweed }, () => {
  const random = seededRandom();
  const pick = (choices) => choices[Math.floor(random() * choices.length)];
  let fleet;
  before(async () => {
    fleet = await StandInFleet.start();
  });
  afterEach(async () => {
    await fleet.killAll();
    await fleet.forgetHosts();
  });
  after(() => fleet?.destroy());

  const addRoomyHost = (hostId) => fleet.addHost(hostId, { room: 1000, leaseMs: 60_000, more: standInWork });
  const sandboxHandle = (sandboxId) => fleet.temporal.workflow.getHandle(`sandbox-${sandboxId}`);
  const send = (handle, name, request) => handle.executeUpdate(name, { args: [request] });

  /** A real host would tell the workflow too. */
  async function loseVm(host, sandboxId) {
    host.sandboxes.delete(sandboxId);
    await sandboxHandle(sandboxId).signal('vmMissing');
  }

  /** Several callers make random calls, and `end` comes among their last. Gives the outcomes that there were. */
  async function overlap(calls, end) {
    const outcomes = new Set();
    const make = async (name, call) => {
      try {
        await call();
        outcomes.add(`${name}: ok`);
      } catch (error) {
        const { type, message } = problemOf(error);
        const hadClosed = /already completed|completed before|closing workflow|not found/i.test(message);
        outcomes.add(`${name}: ${type === 'Internal' && !hadClosed ? `unexpected ${message}` : type}`);
      }
    };
    const call = async (_, caller) => {
      for (let count = 0; count < callsEach; count++) {
        if (caller === 0 && count === callsEach - 2) await make('end', end);
        else await make(...pick(Object.entries(calls)));
      }
    };
    await Promise.all(Array.from({ length: callers }, call));
    return [...outcomes];
  }

  test('a sandbox takes overlapping calls and losses, and leaves no VM when it is killed', async () => {
    const host = await addRoomyHost('for-sandboxes');
    const outcomes = [];
    for (let round = 0; round < rounds; round++) {
      const sandboxId = await fleet.createOne();
      const handle = sandboxHandle(sandboxId);
      const capture = (name, more) =>
        send(handle, name, { operationId: randomId(), wait: pick(['held', 'local']), ...more });
      const { result: snapshot } = await capture('checkpoint');
      const calls = {
        pause: () => capture('pause'),
        checkpoint: () => capture('checkpoint'),
        fork: () => capture('fork', { count: pick([0, 1, 2]), timeoutMs: 600_000 }),
        snapshot: () => capture('snapshot', { buildId: randomUUID(), target: targetOfName(`of-${sandboxId}`) }),
        connect: () => send(handle, 'connect', { timeoutMs: 3600_000 }),
        reboot: () => send(handle, 'connect', { timeoutMs: 3600_000, reboot: true }),
        setTimeout: () => send(handle, 'setTimeout', { timeoutMs: pick([-1, 600_000, 900_000]) }),
        setRetention: () => send(handle, 'setRetention', { seconds: pick([null, 3600]) }),
        setNetwork: () => send(handle, 'setNetwork', {}),
        rollback: () => send(handle, 'rollback', { snapshot }),
        started: () => send(handle, 'started'),
        lose: () => loseVm(host, sandboxId),
      };
      outcomes.push(...(await overlap(calls, () => send(handle, 'kill'))));
      assert.equal((await handle.result()).status.state, 'killed');
      assert.ok(!host.sandboxes.has(sandboxId));
    }
    assert.deepEqual(
      outcomes.filter((outcome) => outcome.includes('unexpected')),
      [],
    );
  });

  test('a sandbox that is lost again and again is parked, and can be resumed', async () => {
    const host = await addRoomyHost('for-a-crash-loop');
    const sandboxId = await fleet.createOne();
    await fleet.checkpoint({ sandboxId }, 'held');
    const states = [];
    for (let losses = 1; losses <= 6; losses++) {
      await loseVm(host, sandboxId);
      const { state } = await until('it has settled', async () => {
        const { status } = (await sandboxHandle(sandboxId).describe()).memo;
        return status.recoveryCount === losses && status.state !== 'recovering' && status;
      });
      states.push(state);
    }
    assert.deepEqual(states, ['running', 'running', 'running', 'running', 'running', 'paused']);
    const { record } = await send(sandboxHandle(sandboxId), 'connect', { timeoutMs: 60_000 });
    assert.equal(record.status.state, 'running');
  });

  test('an episode takes overlapping calls and losses, and leaves no VM when it is closed', async () => {
    const host = await addRoomyHost('for-episodes');
    await fleet.request('DELETE', `/sandboxes/${await fleet.createOne()}`);
    const outcomes = [];
    for (let round = 0; round < rounds; round++) {
      const handle = await fleet.temporal.workflow.start('episode', {
        workflowId: `episode-${randomId()}`,
        taskQueue: controlQueue,
        args: [{ task: { id: 'any', instruction: 'Do it.', verify: 'true' }, idleSeconds: 1, checkpointSeconds: 1 }],
      });
      await send(handle, 'started');
      const view = async () => (await handle.describe()).memo.view;
      const calls = {
        async step() {
          const { nextIndex, generation } = await view();
          await send(handle, 'step', { index: nextIndex, generation, command: 'true' });
        },
        badStep: () => send(handle, 'step', { index: -1 }),
        checkpoint: () => send(handle, 'checkpoint', { wait: pick(['held', 'local', 'never']) }),
        branch: () => send(handle, 'branch', { count: pick([0, 1]) }),
        grade: () => send(handle, 'grade'),
        started: () => send(handle, 'started'),
        rest: () => sleep(1200),
        lose: async () => random() < 0.5 && loseVm(host, (await view()).sandboxId),
      };
      outcomes.push(...(await overlap(calls, () => send(handle, 'close'))));
      assert.equal((await handle.result()).state, 'closed');
      await until('its branches are closed, and no VM is left', async () => {
        const query = "WorkflowType = 'episode' AND ExecutionStatus = 'Running'";
        for await (const { workflowId } of fleet.temporal.workflow.list({ query })) {
          await send(fleet.temporal.workflow.getHandle(workflowId), 'close');
        }
        return host.sandboxes.size === 0;
      });
    }
    assert.deepEqual(
      outcomes.filter((outcome) => outcome.includes('unexpected')),
      [],
    );
  });

  test('a rollout takes overlapping pauses, resumes and losses, and leaves no VM when it ends', async () => {
    const host = await addRoomyHost('for-rollouts');
    await fleet.request('DELETE', `/sandboxes/${await fleet.createOne()}`);
    const coppice = rlClient(fleet);
    const task = { instruction: 'Do it.', verify: 'true', solution: 'true' };
    const tasks = await coppice.addTasks(['a', 'b'].map((id) => ({ ...task, id })));
    for (let round = 0; round < rounds; round++) {
      const isCancelled = round % 2 === 1;
      const rollout = await coppice.startRollout({ tasks, policy: { type: 'oracle' }, groupSize: 3, concurrency: 4 });
      const handle = fleet.temporal.workflow.getHandle(`rollout-${rollout.rolloutId}`);
      const calls = {
        pause: () => send(handle, 'pause'),
        resume: () => send(handle, 'resume'),
        rest: () => sleep(800),
        lose: () => random() < 0.3 && loseVm(host, pick([...host.sandboxes])),
      };
      await overlap(calls, () => isCancelled && send(handle, 'cancel'));
      await send(handle, 'resume').catch(() => 'it has ended');
      const { state, progress } = await handle.result();
      assert.equal((await allResults(rollout)).length, progress.finished);
      assert.equal(state, isCancelled && progress.finished < 6 ? 'cancelled' : 'completed');
      await until('no VM is left', () => host.sandboxes.size === 0);
    }
  });

  test('a host makes each transition of its table, and no other', async () => {
    const hostId = 'walker';
    const { transitions } = hostLifecycle;
    const made = new Set();
    const strays = [];
    let state = 'absent';
    let host;

    /** Does something, and watches the host until it is where `event` leads. */
    async function expect(event, action) {
      assert.ok(transitions[event].from.includes(state), `${event} from ${state}`);
      await action();
      await until(`it is ${transitions[event].to}`, async () => {
        const hosts = await fleet.call('GET', '/coppice/v1/hosts');
        const seen = hosts.find((each) => each.hostId === hostId)?.state ?? 'absent';
        const isListed = Object.values(transitions).some(({ from, to }) => from.includes(state) && to === seen);
        if (seen !== state && !isListed) strays.push(`${state} to ${seen}`);
        state = seen;
        return state === transitions[event].to;
      });
      made.add(event);
    }
    const start = async () => {
      host = await fleet.addHost(hostId);
    };
    const startAnew = () => {
      rmSync(join(host.folder, 'generation'));
      return start();
    };
    const path = `/coppice/v1/hosts/${hostId}`;
    const drain = () => fleet.call('POST', `${path}/drain`);
    const undrain = () => fleet.call('DELETE', `${path}/drain`);

    await expect('join', start);
    // With no other host, nobody takes it over.
    await expect('fallSilent', () => host.stop());
    await expect('report', start);
    await expect('drain', drain);
    await expect('fallSilent', () => host.stop());
    await expect('reportDraining', start);
    await expect('fallSilent', () => host.stop());
    let other;
    await expect('revoke', async () => {
      other = await fleet.addHost('failover');
    });
    await other.stop();
    await expect('joinDraining', startAnew);
    await expect('undrain', undrain);
    await expect('fallSilent', () => host.stop());
    await expect('revoke', () => fleet.call('POST', `${path}/removal`));
    await expect('forget', () => {});

    assert.deepEqual(strays, []);
    assert.deepEqual([...made].sort(), Object.keys(transitions).sort());
  });
});
