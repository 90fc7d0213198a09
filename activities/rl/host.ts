import { setTimeout as sleep } from 'node:timers/promises';
import { Context } from '@temporalio/activity';
import { SharedWork } from '../../domain/async.js';
import { CoppiceError, messageOf } from '../../domain/errors.js';
import type { AgentCall, AgentInstall, Path, StepCall, TaskCall } from '../../domain/rl/messages.js';
import type { AgentPolicy } from '../../domain/rl/policy.js';
import { guestFaults } from '../../domain/sandbox/faults.js';
import { isGuestError } from '../../host/guest/agent.js';
import { GuestProtocolError } from '../../host/guest/fields.js';
import type { Inspector } from '../../host/rl/inspector.js';
import type { TaskRunner } from '../../host/rl/runner.js';
import type { SetUps } from '../../host/rl/set-up.js';
import { isGuestsFault } from '../../host/rl/verifier-result.js';
import { asActivities } from '../failures.js';
import type { Gateway } from './gateway/gateway.js';

/** What an agent can do to its guest must not pass for a failure of the cluster, which would leave it no reward. */
const namingGuest =
  (isGuests: (error: unknown) => boolean) =>
  (error: unknown): never => {
    if (!isGuests(error) && !(error instanceof GuestProtocolError)) throw error;
    throw new CoppiceError('VmFailed', `${guestFaults.broken}: ${messageOf(error)}`);
  };
/** A bad request there can be the caller's. */
export const inStep = namingGuest(isGuestError);
const inGrading = namingGuest(isGuestsFault);

/** A repeat of a call joins its work. Each waits only for its `waitMs`, and then gives nothing. */
export function createJoin() {
  const running = new SharedWork<unknown>();

  return async function join<Value>(
    call: TaskCall,
    what: string,
    work: () => Promise<Value>,
  ): Promise<Value | undefined> {
    const done = new AbortController();
    const working = running.run(`${call.sandboxId} ${call.placement.epoch} ${what}`, work) as Promise<Value>;
    try {
      return await Promise.race([working, sleep(call.waitMs, undefined, { signal: done.signal })]);
    } finally {
      done.abort();
    }
  };
}

/** On a host's queue. Each needs that epoch running here, and gives nothing if its work outlasts `waitMs`. */
export function createRlHostActivities(runner: TaskRunner, setUps: SetUps, gateway: Gateway, inspector: Inspector) {
  const join = createJoin();
  return asActivities(
    {
      /** Effect: the task's folders and files are there, its set-up has run once, and it is healthy. */
      setUpTask: (call: TaskCall) => join(call, 'set up', () => setUps.setUp(call)),

      /** Effect: the guest is as the agent finds it in the call's subtask. */
      beginSubtask: (call: TaskCall) => join(call, 'subtask', () => setUps.beginSubtask(call).catch(inGrading)),

      /** Gives the store's name for the guest's skills and, if asked, its MCP servers' tools. */
      surveyTask: (call: TaskCall, listsTools: boolean) => join(call, 'survey', () => runner.survey(call, listsTools)),

      /**
       * Effect: each command has run once, and the step is in the store. Any snapshot that it gives is held, and will be
       * uploaded and kept while the episode is open. On failure: commands may still be running.
       */
      runStep: (call: StepCall) => join(call, `step ${call.path.length}`, () => runner.step(call).catch(inStep)),

      /** Effect: the gateway's files are in the guest, and the agent's installation has run once. */
      installAgent: (call: TaskCall, install: AgentInstall) =>
        join(call, 'install', () => gateway.agents.install(call, install)),

      /** Effect: the agent has been started. If there is a `step`, the guest has had it, and the rest is as in `runStep`. */
      serveAgent: (call: AgentCall) => join(call, `agent ${call.tryId}`, () => gateway.serve(call).catch(inStep)),

      /** Needs no sandbox. Effect: that `serveAgent` sends no further call to the model. */
      holdAgent(tryId: string): Promise<true> {
        gateway.hold(tryId);
        return Promise.resolve(true);
      },

      /** Needs no sandbox. False while the model thinks. Effect: its answer is in the store, if that works. */
      awaitModel: (path: Path, waitMs: number) =>
        gateway.awaitModel(path, waitMs, Context.current().cancellationSignal),

      /** Effect: the agent has been killed. */
      stopAgent: (call: TaskCall, policy: AgentPolicy) =>
        join(call, 'stop', async () => {
          await (await gateway.agents.open(call, policy)).stop().catch(inStep);
          return true;
        }),

      /** Effect: the task's collect commands have run once, and any artifacts are in the store. */
      collectArtifacts: (call: TaskCall) => join(call, 'collect', () => runner.collect(call).catch(inGrading)),

      /** Effect: the tests are in the guest, and no reward file is. */
      placeTests: (call: TaskCall, artifactsId?: string) =>
        join(call, 'tests', () => runner.placeTests(call, artifactsId).catch(inGrading)),

      /** Effect: the tests have run once. A fault of theirs is a result with no reward, and no failure. */
      runVerifier: (call: TaskCall, episodeId?: string) =>
        join(call, 'verify', () => runner.verify(call, episodeId).catch(inGrading)),

      /** Effect: the guest has a file that gives a bash the step's folder and variables. */
      prepareTerminal: (call: TaskCall, step: number) =>
        join(call, 'terminal', () => inspector.prepareTerminal(call, step).catch(inStep)),

      /** These three each give a new scratch object. Effect of the first two: the guest's processes are stopped. */
      listFiles: (call: TaskCall, folder: string) =>
        join(call, 'list', () => inspector.listFiles(call, folder).catch(inStep)),
      findChanges: (call: TaskCall, folder: string, listId: string) =>
        join(call, 'changes', () => inspector.findChanges(call, folder, listId).catch(inStep)),
      readChanged: (call: TaskCall, changesId: string) =>
        join(call, 'changed', () => inspector.readChanged(call, changesId).catch(inStep)),
    },
    'never',
  );
}

export type RlHostActivities = ReturnType<typeof createRlHostActivities>;
