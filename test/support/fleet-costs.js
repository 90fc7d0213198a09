/** What calls cost in a simulated fleet, in events, bytes and requests. `system/scale` and `npm run bench -- fleet` share these. */
import assert from 'node:assert/strict';
import { startChatServer } from './chat-server.js';
import { rlClient } from './rl.js';
import { sleep, until } from './wait.js';

export const simulatedTask = { id: 'simulated', instruction: 'Do it.', verify: 'true', solution: 'true' };
const samples = 7;
/** Beyond a simulated host's delay before an upload. */
const uploadMs = 1100;
const beyondFleet = /area="(?!hosts)/;

const medianOf = (all, name) => all.map((each) => each[name]).sort((a, b) => a - b)[Math.floor(all.length / 2)];

/** `call` gives the workflows that it has added to, beyond `workflowIds`. Placement is the requests for hosts' records. */
async function costOf(fleet, workflowIds, call) {
  await sleep(uploadMs);
  const all = [];
  const requestsBefore = await fleet.storeRequests(beyondFleet);
  for (let sample = 0; sample < samples; sample++) {
    const before = await fleet.settledHistoryOf(workflowIds, 50);
    const placedBefore = await fleet.storeRequests(/area="hosts"/, ['api']);
    const added = (await call()) ?? [];
    const placement = (await fleet.storeRequests(/area="hosts"/, ['api'])) - placedBefore;
    const { events, bytes } = await fleet.settledHistoryOf([...workflowIds, ...added]);
    all.push({ events: events - before.events, bytes: bytes - before.bytes, placement });
  }
  await sleep(uploadMs);
  const storeRequests = Math.round(((await fleet.storeRequests(beyondFleet)) - requestsBefore) / samples);
  return {
    events: medianOf(all, 'events'),
    bytes: medianOf(all, 'bytes'),
    placement: medianOf(all, 'placement'),
    storeRequests,
  };
}

export const costOfCreate = (fleet) => costOf(fleet, [], async () => [`sandbox-${await fleet.createOne()}`]);

export async function costOfFork(fleet) {
  const sourceId = await fleet.createOne();
  return costOf(fleet, [`sandbox-${sourceId}`], async () => {
    const [{ sandbox }] = await fleet.call('POST', `/sandboxes/${sourceId}/fork`, { count: 1, timeout: 3600 });
    const workflowId = `sandbox-${sandbox.sandboxID}`;
    await until('it has a workflow', () => fleet.temporal.workflow.getHandle(workflowId).describe());
    return [workflowId];
  });
}

export async function costOfStep(fleet, outputBytes) {
  const episode = await rlClient(fleet).reset(simulatedTask, { outputBytes: 256 << 10 });
  await episode.step('true');
  const cost = await costOf(fleet, [`episode-${episode.episodeId}`], async () => {
    assert.equal((await episode.step(`print ${outputBytes}`)).output.length, outputBytes);
  });
  await episode.close();
  return cost;
}

/** The events of an episode with ten turns more than another, for each of those turns. */
export async function eventsOfChatTurn(fleet) {
  const eventsOf = async (turns) => {
    const server = await startChatServer(async ({ outputs }) => {
      await sleep(outputs.length === 0 ? 1000 : 0);
      return outputs.length < turns ? 'print 100' : undefined;
    });
    try {
      const episode = await rlClient(fleet).reset(simulatedTask, { policy: server.policy, checkpointEvery: 50 });
      assert.equal((await episode.awaitEnd()).nextIndex, turns + 1);
      const { events } = await fleet.temporal.workflow.getHandle(`episode-${episode.episodeId}`).fetchHistory();
      const names = events.map((event) => event.activityTaskScheduledEventAttributes?.activityType.name);
      // The first answer is slow, so that the caller's own update is over by then in both.
      return names.lastIndexOf('keepSandbox') - names.findIndex((name) => name === 'takeTurns' || name === 'askModel');
    } finally {
      server.stop();
    }
  };
  return ((await eventsOf(12)) - (await eventsOf(2))) / 10;
}

/** For each host and each lease. */
export async function costOfIdleHost(fleet) {
  const workflowIds = fleet.standingWorkflowIds;
  const hosts = fleet.liveHosts.length;
  const before = await fleet.settledHistoryOf(workflowIds, fleet.leaseMs / 3);
  const look = async () => ({
    at: performance.now(),
    requests: await fleet.storeRequests(),
    calls: await fleet.temporalCalls(),
  });
  const first = await look();
  await sleep(fleet.leaseMs - (performance.now() - first.at));
  const last = await look();
  const hostLeases = (hosts * (last.at - first.at)) / fleet.leaseMs;
  return {
    events: ((await fleet.historyOf(workflowIds)).events - before.events) / hosts,
    storeRequests: (last.requests - first.requests) / hostLeases,
    temporalCalls: (last.calls - first.calls) / hostLeases,
  };
}

/** Stops the host just after a report, the worst moment, and gives when. */
export async function stopAfterReport(fleet, host) {
  await host.lease.report();
  void host.stop();
  return performance.now();
}

/** A host with one sandbox that has a durable checkpoint dies. Gives the time until that runs elsewhere, in leases. */
export async function costOfHostLoss(fleet) {
  await fleet.killAll();
  const sandboxId = await fleet.createOne();
  const { hostId } = await fleet.checkpoint({ sandboxId });
  const victim = fleet.liveHosts.find((host) => host.hostId === hostId);
  const { workflowId } = fleet.watchOf(victim);
  const before = await fleet.settledHistoryOf([workflowId], fleet.leaseMs / 3);
  let storeRequests = 0;
  const diedAt = await stopAfterReport(fleet, victim);
  fleet.s3.onRequest = ({ method, url }) => {
    const path = url.split('?')[0];
    storeRequests += Number(path.endsWith(`/${hostId}`) || (method === 'GET' && path.includes('/digest/')));
  };
  await until(
    'it runs elsewhere',
    () => fleet.liveHosts.some((host) => host.sandboxes.has(sandboxId)),
    4 * fleet.leaseMs,
  );
  const mendedAt = performance.now();
  fleet.s3.onRequest = undefined;
  const events = (await fleet.historyOf([workflowId])).events - before.events;
  return { leases: (mendedAt - diedAt) / fleet.leaseMs, storeRequests, events, victim };
}

/** Of a step that lasts. They are counted at the hosts, since Temporal's count has the survey's in it. */
export async function heartbeatsPerMinute(fleet) {
  const soFar = () => fleet.hosts.reduce((sum, { heartbeats }) => sum + heartbeats, 0);
  const count = 20;
  const episodes = await Promise.all(Array.from({ length: count }, () => rlClient(fleet).reset(simulatedTask)));
  const before = soFar();
  await Promise.all(episodes.map((episode) => episode.step('sleep 65')));
  const beats = soFar() - before;
  await Promise.all(episodes.map((episode) => episode.close()));
  assert.ok(beats > 0, 'none was counted');
  return beats / count;
}
