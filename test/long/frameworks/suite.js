/** A framework's tests are in Python, where its own code drives the adapter against a real cluster. */
import { once } from 'node:events';
import { createServer } from 'node:http';
import { test } from 'node:test';
import { Local } from '../../support/local.js';
import { signalIfAlive } from '../../support/processes.js';
import { checkTypes, runPytest } from '../../support/python.js';
import { until } from '../../support/wait.js';
import { frameworksPython } from './environment.js';

/** Each request kills every VM, as the loss of their host would. The answer is how many there were. */
async function startVmKiller(local) {
  const server = createServer((_request, response) => {
    const vms = local.vms().filter(({ pid }) => pid);
    for (const { pid } of vms) signalIfAlive(pid);
    response.end(String(vms.length));
  });
  await once(server.listen(0, '127.0.0.1'), 'listening');
  return server;
}

const openEpisodes = (local) =>
  local.withTemporal(({ workflow }) => workflow.count('WorkflowType = "episode" AND ExecutionStatus = "Running"'));

export function testAdapter(name, source) {
  const python = frameworksPython.find();
  const skip = !python && frameworksPython.missing;

  test(`${name} drives its adapter, and nothing is left behind`, { skip }, async (t) => {
    const local = await Local.start();
    const killer = await startVmKiller(local);
    t.after(() => Promise.all([local.destroy(), killer.close()]));
    const variables = {
      TEST_VM_KILLER: `http://127.0.0.1:${killer.address().port}`,
      HOME: local.dataDir,
      HF_HUB_OFFLINE: '1',
      GRADIO_ANALYTICS_ENABLED: '0',
    };
    t.diagnostic(await runPytest(python, local, [`test/long/frameworks/test_${name.toLowerCase()}.py`], variables));
    await until('no VM or episode is left', async () => local.vms().length + (await openEpisodes(local)).count === 0);
  });

  test(`the adapter has the types that ${name} asks for`, { skip }, () => checkTypes(python, [source]));
}
