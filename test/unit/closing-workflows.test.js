/** Calls that meet a workflow as it closes. Temporal is real; the test is the worker, so it sets the order of events. */
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { Client } from '@temporalio/client';
import proto from '@temporalio/proto';
import { callTemporal } from '../../dist/api/temporal/calls.js';
import { SandboxWorkflows } from '../../dist/api/temporal/sandbox-workflows.js';
import { WorkflowClient } from '../../dist/api/temporal/workflow-client.js';
import { controlQueue } from '../../dist/domain/temporal/names.js';
import { presentationOf } from '../../dist/domain/sandbox/visibility.js';
import { connectToNewTemporal } from '../support/temporal.js';
import { until } from '../support/wait.js';

const { api } = proto.temporal;
const { CommandType, UpdateWorkflowExecutionLifecycleStage: Stage } = api.enums.v1;
const namespace = 'default';
const complete = {
  commandType: CommandType.COMMAND_TYPE_COMPLETE_WORKFLOW_EXECUTION,
  completeWorkflowExecutionCommandAttributes: {},
};

const recordOf = (sandboxId, state) => ({
  spec: {
    sandboxId,
    rootId: sandboxId,
    templateId: 'base',
    machine: { cpuCount: 1, memoryMb: 512 },
    metadata: {},
    createdAt: 0,
  },
  status: { state, revision: 1, startedAt: 0, placement: { hostId: 'host' } },
});

function acceptanceOf({ id, protocolInstanceId, eventId }) {
  const fields = { acceptedRequestMessageId: id, acceptedRequestSequencingEventId: eventId };
  const body = {
    type_url: 'type.googleapis.com/temporal.api.update.v1.Acceptance',
    value: api.update.v1.Acceptance.encode(fields).finish(),
  };
  return { id: `${id}/accept`, protocolInstanceId, body };
}

test('a call that meets a closing workflow gets the answer that it would get a moment later', async (t) => {
  const connection = await connectToNewTemporal(t);
  const service = connection.workflowService;
  let updateId;
  const interceptor = {
    startUpdate: (input, next) => {
      updateId = input.options.updateId;
      return next(input);
    },
    startUpdateWithStart: (input, next) => {
      updateId = input.updateOptions.updateId;
      return next(input);
    },
  };
  const client = new Client({ connection, interceptors: { workflow: [interceptor] } });
  const workflows = new SandboxWorkflows(client, 1);

  const nextTask = () =>
    connection.withDeadline(Date.now() + 60_000, () =>
      service.pollWorkflowTaskQueue({ namespace, taskQueue: { name: controlQueue } }),
    );
  const answer = ({ taskToken }, reply) => service.respondWorkflowTaskCompleted({ namespace, taskToken, ...reply });
  const untilAdmitted = ({ workflowId }) =>
    until('Temporal holds the update', async () => {
      const updateRef = { workflowExecution: { workflowId }, updateId };
      const { stage } = await service.pollWorkflowExecutionUpdate({ namespace, updateRef });
      return stage === Stage.UPDATE_WORKFLOW_EXECUTION_LIFECYCLE_STAGE_ADMITTED;
    });

  async function acceptAndTerminate(handle) {
    await untilAdmitted(handle);
    const task = await nextTask();
    await answer(task, { messages: task.messages.map(acceptanceOf) });
    await handle.terminate();
  }

  const endings = {
    async 'it completes before it sees the call'(handle, call) {
      const task = await nextTask();
      call();
      await untilAdmitted(handle);
      await answer(task, { commands: [complete] });
    },
    async 'an event, such as the end of a child, makes Temporal refuse its first try to complete'(handle, call) {
      call();
      await untilAdmitted(handle);
      const task = await nextTask();
      assert.equal(task.messages.length, 1);
      await handle.signal('vmMissing');
      await assert.rejects(answer(task, { commands: [complete] }), /UnhandledCommand/);
      await answer(await nextTask(), { commands: [complete] });
    },
    async 'it is terminated after it has accepted the call'(handle, call) {
      call();
      await acceptAndTerminate(handle);
    },
  };
  const calls = {
    async 'a connect finds no sandbox'(sandboxId) {
      await assert.rejects(workflows.update(sandboxId, 'connect', { timeoutMs: 1 }), { type: 'SandboxNotFound' });
    },
    async 'a repeated create gives the sandbox that was made'(sandboxId) {
      const input = { spec: recordOf(sandboxId).spec, timeoutMs: 1, pacing: { timeScale: 1 } };
      assert.deepEqual(await workflows.create(input), recordOf(sandboxId, 'killed'));
    },
    async 'a call on an episode finds it closed'(sandboxId) {
      assert.equal(await new WorkflowClient(client).update(`sandbox-${sandboxId}`, 'close', {}, 60_000), undefined);
    },
  };

  let count = 0;
  for (const [ending, end] of Object.entries(endings)) {
    for (const [expectation, call] of Object.entries(calls)) {
      await t.test(`if ${ending}, ${expectation}`, async () => {
        const sandboxId = `s${count++}`;
        const options = {
          workflowId: `sandbox-${sandboxId}`,
          taskQueue: controlQueue,
          workflowTaskTimeout: '1 minute',
        };
        const handle = await until('Temporal takes it', () =>
          client.workflow.start('sandbox', { ...options, ...presentationOf(recordOf(sandboxId, 'killed'), 0) }),
        );
        let called;
        await end(handle, () => (called = call(sandboxId)).catch(() => {}));
        await called;
      });
    }
  }

  const terminateUnseen = (handle) => untilAdmitted(handle).then(() => handle.terminate());
  for (const end of [acceptAndTerminate, terminateUnseen]) {
    await t.test(`a create whose workflow is terminated before it has a VM says so (${end.name})`, async () => {
      const sandboxId = `s${count++}`;
      const input = { spec: recordOf(sandboxId).spec, timeoutMs: 1, pacing: { timeScale: 1 } };
      const expected = { type: 'WrongState', message: /did not start: its workflow was terminated/ };
      await Promise.all([
        assert.rejects(workflows.create(input), expected),
        end(client.workflow.getHandle(`sandbox-${sandboxId}`)),
      ]);
      await assert.rejects(workflows.awaitStart(sandboxId), { type: 'SandboxNotFound', message: /terminated/ });
    });
  }
});

test('a call that may wait for a day gives up after a minute of failing workflow tasks', async (t) => {
  t.mock.timers.enable({ apis: ['Date'] });
  const metadata = new Map([['grpc-status-details-bin', ['temporal.api.errordetails.v1.WorkflowNotReadyFailure']]]);
  const refuse = t.mock.fn(async () => {
    t.mock.timers.tick(20_000);
    throw Object.assign(new Error('not ready'), { code: 9, details: '', metadata });
  });
  const client = { withDeadline: (_deadline, call) => call() };
  await assert.rejects(callTemporal(client, 86_400_000, 'write', refuse), {
    type: 'OutcomeUnknown',
    message: /keep failing/,
  });
  assert.equal(refuse.mock.callCount(), 4);
});
