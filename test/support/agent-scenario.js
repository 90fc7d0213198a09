import assert from 'node:assert/strict';
import { readFileSync } from 'node:fs';
import { deferred } from '../../dist/domain/async.js';
import { startChatServer } from './chat-server.js';
import { outsideAddress } from './emulated-host.js';
import { killHostWorker } from './host-worker.js';
import { rlClient } from './rl.js';
import { until } from './wait.js';

export const noNetwork = { denyOut: ['0.0.0.0/0'] };

export const tinyAgent = {
  install: 'printf %s "$SOURCE" > /opt/agent.py',
  command: 'python3 /opt/agent.py',
  env: { SOURCE: readFileSync(new URL('tiny_agent.py', import.meta.url), 'utf8') },
};

/** A scripted model, and a policy whose agent calls it. */
export async function startModelFor(t, cluster, agent, script) {
  const chat = await startChatServer(script);
  t.after(chat.stop);
  const { baseUrl } = chat.policy;
  const inReach = cluster.machines instanceof Map ? baseUrl.replace('127.0.0.1', outsideAddress) : baseUrl;
  return { requests: chat.requests, policy: { ...chat.policy, ...agent, type: 'agent', baseUrl: inReach } };
}

export async function addOfflineTask(cluster, verify) {
  const { taskId } = await cluster.call('POST', '/coppice/v1/tasks', {
    name: 'offline',
    instruction: 'Keep a log, café.',
    environment: { template: 'base', network: noNetwork },
    agent: { network: noNetwork },
    verifier: { command: verify, scoresExitCode: true, network: noNetwork },
  });
  return taskId;
}

export const agentStepsOf = (trajectory) => trajectory.steps.filter(({ source }) => source === 'agent');
export const commandOf = (step) => step.tool_calls?.[0].arguments.command;
export const resultOf = (step) => step.observation?.results[0].content;

/**
 * An agent with no network is forked four ways while it waits for the model, and a host's worker is killed while all
 * four wait. Each then gets a sample of its own. `lastMove` is how the model tells this agent to stop.
 */
export async function forkRunningAgent(t, cluster, agent, { task, first = 'true', lastMove, waitMs } = {}) {
  const gate = deferred();
  let samples = 0;
  const { policy, requests } = await startModelFor(t, cluster, agent, async ({ outputs }) => {
    if (outputs.length === 0) return `${first}\necho shared >> /tmp/log; setsid sleep 9000 > /dev/null 2>&1 &`;
    if (outputs.length > 1) return lastMove;
    await gate.promise;
    return `echo sample-${++samples} >> /tmp/log; cat /tmp/log; pgrep -cx sleep`;
  });
  const taskId = task ?? (await addOfflineTask(cluster, '[ "$(wc -l < /tmp/log)" = 2 ]'));
  const parent = await rlClient(cluster).reset(taskId, { policy: { ...policy, apiKey: 'sk-secret' }, idleSeconds: 0 });
  await until('the agent waits for its second answer', () => requests.length === 2, waitMs);
  const episodes = [parent, ...(await parent.branch(3))];
  await until('each fork has asked', () => requests.length === 5, waitMs);

  const { sandboxId } = await parent.describe();
  await killHostWorker(cluster, (await cluster.record({ sandboxId })).hostId);
  gate.resolve();

  const views = await Promise.all(episodes.map((episode) => episode.awaitEnd()));
  assert.deepEqual(
    views.map(({ state, grade, reason }) => [state, grade.outcome, grade.reward, reason]),
    Array(4).fill(['closed', 'completed', 1, null]),
  );
  const trajectories = await Promise.all(episodes.map((episode) => episode.trajectory()));
  const [firsts, seconds] = [0, 1].map((at) => trajectories.map((trajectory) => agentStepsOf(trajectory)[at]));
  for (const step of firsts) assert.deepEqual(step, firsts[0]);
  const names = seconds.map((step) => /sample-\d+/.exec(commandOf(step))[0]);
  assert.equal(new Set(names).size, 4);
  for (const [at, step] of seconds.entries()) {
    assert.match(resultOf(step).replaceAll('\\n', '\n'), new RegExp(`shared\n${names[at]}\n1\n`));
  }
  const sent = requests.map(({ authorization, model, seed }) => `${authorization} ${model} ${seed}`);
  assert.deepEqual([...new Set(sent)], ['Bearer sk-secret scripted undefined']);
  return { views, trajectories };
}
