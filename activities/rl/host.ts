import { setTimeout as sleep } from 'node:timers/promises';
import { SharedWork } from '../../domain/async.js';
import { CoppiceError, messageOf } from '../../domain/errors.js';
import type { StepCall, TaskCall } from '../../domain/rl/messages.js';
import { guestFaults } from '../../domain/sandbox/faults.js';
import { isGuestError } from '../../host/guest/agent.js';
import { GuestProtocolError } from '../../host/guest/fields.js';
import type { TaskRunner } from '../../host/rl/runner.js';
import { isGuestsFault } from '../../host/rl/verifier-result.js';
import { asActivities } from '../failures.js';

/** What an agent can do to its guest must not pass for a failure of the cluster, which would leave it no reward. */
const namingGuest =
  (isGuests: (error: unknown) => boolean) =>
  (error: unknown): never => {
    if (!isGuests(error) && !(error instanceof GuestProtocolError)) throw error;
    throw new CoppiceError('VmFailed', `${guestFaults.broken}: ${messageOf(error)}`);
  };
/** A bad request there can be the caller's. */
const inStep = namingGuest(isGuestError);
const inGrading = namingGuest(isGuestsFault);

/** On a host's queue. Each needs that epoch running here, and gives nothing if its work outlasts `waitMs`. */
export function createRlHostActivities(runner: TaskRunner) {
  const running = new SharedWork<unknown>();

  async function join<Value>(call: TaskCall, what: string, work: () => Promise<Value>): Promise<Value | undefined> {
    const done = new AbortController();
    const working = running.run(`${call.sandboxId} ${call.placement.epoch} ${what}`, work) as Promise<Value>;
    try {
      return await Promise.race([working, sleep(call.waitMs, undefined, { signal: done.signal })]);
    } finally {
      done.abort();
    }
  }

  return asActivities(
    {
      /** Effect: the task's folders and files are there, its set-up has run once, and it is healthy. */
      setUpTask: (call: TaskCall) => join(call, 'set up', () => runner.setUp(call)),

      /**
       * Effect: each command has run once, and the step is in the store. Any snapshot that it gives is held, and will be
       * uploaded and kept while the episode is open. On failure: commands may still be running.
       */
      runStep: (call: StepCall) => join(call, `step ${call.path.length}`, () => runner.step(call).catch(inStep)),

      /** Effect: the task's collect commands have run once, and any artifacts are in the store. */
      collectArtifacts: (call: TaskCall) => join(call, 'collect', () => runner.collect(call).catch(inGrading)),

      /** Effect: the tests are in the guest, and no reward file is. */
      placeTests: (call: TaskCall, artifactsId?: string) =>
        join(call, 'tests', () => runner.placeTests(call, artifactsId).catch(inGrading)),

      /** Effect: the tests have run once. A fault of theirs is a result with no reward, and no failure. */
      runVerifier: (call: TaskCall) => join(call, 'verify', () => runner.verify(call).catch(inGrading)),
    },
    'never',
  );
}

export type RlHostActivities = ReturnType<typeof createRlHostActivities>;
