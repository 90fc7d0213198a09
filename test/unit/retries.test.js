/** What an activity tells Temporal about trying again. */
import assert from 'node:assert/strict';
import { randomUUID } from 'node:crypto';
import { test } from 'node:test';
import { asyncLocalStorage } from '@temporalio/activity';
import { asActivities } from '../../dist/activities/failures.js';
import { CoppiceError } from '../../dist/domain/errors.js';
import { retries } from '../../dist/domain/process/metrics.js';

/** The failure of each attempt, up to the one that is final. */
async function attemptsOf(errorAt, { isCleanUp = false, most = 100 } = {}) {
  const fail = (attempt) => Promise.reject(errorAt(attempt));
  const { work } = asActivities({ work: fail }, 'by table', isCleanUp ? ['work'] : []);
  const failures = [];
  const workflowExecution = { runId: randomUUID() };
  for (let attempt = 1; attempt <= most && !failures.at(-1)?.nonRetryable; attempt++) {
    const context = { info: { attempt, workflowExecution, activityId: '1' }, log: { error() {} }, heartbeat() {} };
    failures.push(await asyncLocalStorage.run(context, () => work(attempt)).catch((error) => error));
  }
  return failures;
}

const outage = () => new CoppiceError('Unavailable', 'the store is down');
const bug = () => new TypeError('x is undefined');

test('a bug or a refusal by the store fails with its cause after eight attempts', async () => {
  for (const error of [bug(), new CoppiceError('StoreRefused', 'Access Denied')]) {
    const failures = await attemptsOf(() => error);
    assert.equal(failures.length, 8);
    assert.match(failures.at(-1).message, new RegExp(error.message));
  }
});

test('an outage is waited out, slowly in the end, and uses up none of those attempts', async () => {
  const failures = await attemptsOf((attempt) => (attempt <= 50 ? outage() : bug()));
  assert.deepEqual([failures.length, failures[0].nextRetryDelay, failures[49].nextRetryDelay], [58, undefined, 30_000]);
});

test('a clean-up never gives up, backs off to five minutes, and is counted', async () => {
  retries.reset();
  const failures = await attemptsOf(bug, { isCleanUp: true });
  assert.deepEqual([failures.length, failures.at(-1).nonRetryable], [100, false]);
  assert.equal(failures.at(-1).nextRetryDelay, 300_000);
  assert.deepEqual((await retries.get()).values, [{ labels: { work: 'work', cause: 'Internal' }, value: 100 }]);
});

test('an activity beats three times in its heartbeat timeout', async (t) => {
  t.mock.timers.enable({ apis: ['setInterval'] });
  const { wait } = asActivities({ wait: async () => t.mock.timers.tick(120_000) }, 'never');
  const context = { info: { heartbeatTimeoutMs: 60_000 }, heartbeat: t.mock.fn() };
  await asyncLocalStorage.run(context, wait);
  assert.equal(context.heartbeat.mock.callCount(), 6);
});
