import assert from 'node:assert/strict';
import { test } from 'node:test';
import { CreateQueue } from '../../dist/api/create-queue.js';
import { CoppiceError } from '../../dist/domain/errors.js';
import { limits } from '../../dist/domain/limits.js';
import { sleep } from '../support/wait.js';

const machine = { memoryMb: 512, platform: { driver: 'qemu', vmmVersion: '7', cpu: 'emulated' } };
const started = { status: { placement: { hostId: 'only' } } };

/** Of one host that says it is full. Creates wait 100 ms for room, and 300 ms more for a report. */
function queueOver(reportedAt, timeScale = 0.1) {
  const host = { hostId: 'only', platform: machine.platform, generation: 1, revokedGeneration: 0, leaseMs: 90_000 };
  const recent = async () => [{ ...host, cpus: 2, memory: { roomMb: 0 }, reportedAt: reportedAt() }];
  const queue = new CreateQueue({ recent }, 100, timeScale);
  const outcomeOf = (create) =>
    queue.run(machine, new AbortController().signal, create).then(
      () => 'started',
      ({ type }) => type,
    );
  return (count, create) => Promise.all(Array.from({ length: count }, () => outcomeOf(create)));
}

test('a report that is out of date refuses nobody, and more go at once as they find room', async () => {
  const longAgo = Date.now() - 1000;
  let underWay = 0;
  let most = 0;
  const outcomes = await queueOver(() => longAgo)(40, async () => {
    most = Math.max(most, ++underWay);
    await sleep(100);
    underWay--;
    return started;
  });
  assert.deepEqual([new Set(outcomes), most], [new Set(['started']), 8]);
});

test('fresh reports of no room refuse those who wait, while the scout is still out', async () => {
  let calls = 0;
  const outcomes = await queueOver(Date.now)(20, async () => {
    calls++;
    await sleep(900);
    return started;
  });
  assert.deepEqual([calls, outcomes], [1, ['started', ...Array(19).fill('NoCapacity')]]);
});

test('one create more than may wait is refused as busy', async () => {
  const outcomes = await queueOver(Date.now, 100)(limits.queuedCreates + 2, async () => {
    await sleep(200);
    throw new CoppiceError('NoCapacity', 'full');
  });
  assert.deepEqual([outcomes.indexOf('Busy'), outcomes.at(-2)], [outcomes.length - 1, 'NoCapacity']);
});
