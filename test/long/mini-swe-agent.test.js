/** mini-swe-agent as it is on PyPI, in a guest whose task has no network. */
import assert from 'node:assert/strict';
import { execFileSync } from 'node:child_process';
import { once } from 'node:events';
import { createReadStream, existsSync, readFileSync } from 'node:fs';
import { createServer } from 'node:http';
import { join } from 'node:path';
import { after, before, describe, test } from 'node:test';
import { agentStepsOf, forkRunningAgent, resultOf } from '../support/agent-scenario.js';
import { outsideAddress } from '../support/emulated-host.js';
import { requireIsolation } from '../support/isolate.js';
import { startLlama, withoutLlama } from '../support/llama.js';
import { Local } from '../support/local.js';
import { coppiceCommand, repository, runToEnd } from '../support/processes.js';
import { rlClient } from '../support/rl.js';
import { miniArchive } from './mini-swe-agent.tools.js';

const example = join(repository, 'examples/tasks/fix-median');
const index = `${outsideAddress}:8080`;
const mini = {
  install: `curl -sf http://${index}/ | tar x -C /opt`,
  installNetwork: {},
  command: 'python3 -m minisweagent --yolo --exit-immediately -m "openai/$COPPICE_MODEL" -t "$COPPICE_INSTRUCTION"',
  env: {
    PYTHONPATH: '/opt/packages',
    MSWEA_CONFIGURED: 'true',
    MSWEA_COST_TRACKING: 'ignore_errors',
    LITELLM_LOCAL_MODEL_COST_MAP: 'True',
  },
};
const waitMs = 1800_000;

describe('mini-swe-agent', { skip: !existsSync(miniArchive()) && withoutLlama }, () => {
  let local;
  let downloads = 0;
  before(async () => {
    requireIsolation();
    execFileSync('ip', ['address', 'add', outsideAddress, 'dev', 'lo']);
    const server = createServer((_request, response) => {
      downloads++;
      createReadStream(miniArchive()).pipe(response);
    });
    await once(server.listen(8080, outsideAddress).unref(), 'listening');
    local = await Local.start({ COPPICE_NETWORK_ALLOW: index });
  });
  after(() => local?.destroy());

  test('solves an example against a scripted model, forked four ways, through a kill of the host worker', async (t) => {
    const [task] = await rlClient(local).addTasks(example, { timeoutMultiplier: 10 });
    const solution = readFileSync(join(example, 'solution/solve.sh'), 'utf8');
    const first = `curl -sm 5 http://${index}/ || echo unreachable\n${solution}\ntrue`;
    const lastMove = 'echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT';
    const { trajectories } = await forkRunningAgent(t, local, mini, { task, first, lastMove, waitMs });
    assert.match(resultOf(agentStepsOf(trajectories[0])[0]), /unreachable/);
    assert.deepEqual([downloads, ...trajectories.map(({ extra }) => extra.agent_exit.exit_code)], [1, 0, 0, 0, 0]);
  });

  test('runs against a real model from the command line, and its calls are exported with their tokens', async (t) => {
    const llama = await startLlama();
    t.after(llama.stop);
    const coppice = async (...args) => {
      const { status, stdout, stderr } = await runToEnd([...coppiceCommand, 'rollout', ...args], local.variables);
      assert.equal(status, 0, stderr);
      return stdout.trim().split('\n');
    };
    const [rolloutId] = await coppice(
      ...[
        example,
        '--policy',
        'agent',
        '--timeout-multiplier',
        '10',
        '--max-steps',
        '3',
        '--require-tokens',
        '--detach',
      ],
      ...['--base-url', llama.baseUrl, '--model', 'smol', '--parameters', '{"max_tokens": 40}'],
      ...['--agent-command', mini.command, '--agent-install', mini.install, '--agent-install-online'],
      ...Object.entries(mini.env).flatMap((variable) => ['--agent-env', variable.join('=')]),
    );
    const sequences = (await coppice('export', rolloutId)).map(JSON.parse);
    assert.deepEqual(
      sequences.flatMap(({ turns }) => turns.map(({ step }) => step)),
      [0, 1, 2],
    );
    for (const { reward, lossMask, logprobs } of sequences) {
      assert.equal(typeof reward, 'number');
      assert.ok(logprobs.some((logprob, at) => lossMask[at] === 1 && logprob < 0));
    }
  });
});
