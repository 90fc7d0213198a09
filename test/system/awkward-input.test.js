/** Every route gets requests that are valid but for one awkward value. AWKWARD_EFFORT=10 sends ten times as many. */
import assert from 'node:assert/strict';
import { once } from 'node:events';
import { createServer } from 'node:http';
import { connect } from 'node:net';
import { after, before, test } from 'node:test';
import { inspect } from 'node:util';
import { sha256 } from '../../dist/domain/keys.js';
import { controlRoutes } from '../support/awkward/control-routes.js';
import { envdRoutes } from '../support/awkward/envd-routes.js';
import { placesIn, usualValue } from '../support/awkward/places.js';
import { send } from '../support/awkward/send.js';
import { lightTask, Things } from '../support/awkward/things.js';
import { badEscapes, effort, nested, Suffix, valuesOfOtherTypes, valuesOfType } from '../support/awkward/values.js';
import { startChatServer } from '../support/chat-server.js';
import { requireIsolation } from '../support/isolate.js';
import { Local } from '../support/local.js';
import { seed, seededRandom } from '../support/property.js';
import { registeredRoutes } from '../support/routes.js';

const valuesPerPlace = 6 * effort;
/** Of a route that starts or saves a VM. */
const costlyAccepted = { headers: Math.ceil(effort / 3), others: 2 * effort };
const processes = ['api', 'worker', 'temporal', 'host-local-1', 'storage-local-1'];

const registered = await registeredRoutes();
const routes = [...controlRoutes(registered), ...envdRoutes];
const tallies = new Map();

let local;
let things;
let chat;
let registry;
let firstPids;
before(async () => {
  requireIsolation();
  chat = await startChatServer(({ outputs }) => (outputs.length === 0 ? 'true' : undefined));
  registry = createServer((_request, response) => response.writeHead(404).end());
  await once(registry.listen(0, '127.0.0.1'), 'listening');
  local = await Local.start({
    COPPICE_IMAGE_MAP: `e2bdev/base=template:base *=http://127.0.0.1:${registry.address().port}/image`,
  });
  things = new Things(local);
  firstPids = processes.map((name) => local.pidOf(name));
});
after(async () => {
  chat?.stop();
  registry?.close();
  await local?.destroy();
});

const brief = (value) => inspect(value, { maxStringLength: 40, breakLength: Infinity, depth: 3 });
const isAccepted = ({ status }) => status >= 200 && status < 300;

/** A 502 is how the proxy says, as E2B's does, that there is no such sandbox or that its port is closed. */
const isFault = ({ status }, { isEnvd }) => status === 0 || (status >= 500 && !(isEnvd && status === 502));

/** Each route has a sequence of its own, so that --test-name-pattern repeats its requests. */
function casesOf(route) {
  const random = seededRandom(seed ^ parseInt(sha256(route.name).slice(0, 8), 16));
  const shuffled = (items) =>
    items
      .map((item) => [random(), item])
      .sort(([a], [b]) => a - b)
      .map(([, item]) => item);
  const places = [...placesIn(route.schema)].filter(({ name }) => name === 'body' || name.includes('.'));
  const cases = places.flatMap((place) => {
    const count = route.isDocumented && !place.name.startsWith('headers') ? valuesPerPlace : valuesPerPlace / 3;
    // A hundred VMs would not be awkward, only slow.
    const isMany = (value) => /\.(count|groupSize)$/.test(place.name) && value > 2 && value <= place.schema.maximum;
    const others = [...valuesOfOtherTypes, ...(/^(path|query)/.test(place.name) ? badEscapes : [])];
    return [
      ...shuffled(valuesOfType(place.schema)).slice(0, count),
      ...shuffled(others).slice(0, Math.ceil(count / 3)),
    ].flatMap((value) => (isMany(value) ? [] : { place, value }));
  });
  const kept = ({ place, value }) => ({ place, value: typeof value === 'string' ? new Suffix(value) : value });
  return shuffled(route.keepsToFolder ? cases.map(kept) : cases);
}

async function exercise(route) {
  const tally = { sent: 0, accepted: 0, faults: [] };
  const left = { ...costlyAccepted };
  const surroundings = { modelUrl: `${chat.policy.baseUrl}/` };

  async function attempt(request, usual, what) {
    const judged = async (to, parts, label) => {
      const answer = await send(local, to, parts);
      if (isFault(answer, route)) tally.faults.push(`${what}${label}: ${answer.status} ${answer.text.slice(0, 300)}`);
      return answer;
    };
    const jsonOf = (answer) => (isAccepted(answer) && /^[[{]/.test(answer.text) ? JSON.parse(answer.text) : undefined);
    const call = async (method, path, body, headers) =>
      jsonOf(await judged({ method, path }, { body, headers }, `, then ${method} ${path}`));
    const answer = await judged(route, request, '');
    tally.sent++;
    if (!isAccepted(answer)) return answer;
    tally.accepted++;
    await route.sequel?.(call, jsonOf(answer), usual);
    return answer;
  }

  const usuals = new Map();
  for (const { place, value } of casesOf(route)) {
    const [part] = place.name.split('.');
    const share = part === 'headers' ? part : 'others';
    const isSpent = route.isCostly && left[share] <= 0;
    if (isSpent && part !== 'path' && part !== 'body') continue;
    if (!usuals.has(place.name)) usuals.set(place.name, await route.usual(things, place.name, surroundings));
    const usual = usuals.get(place.name);
    const request = place.fill(value, usual);
    if (isSpent && part === 'body' && route.takes(request.body)) continue;
    if (!isAccepted(await attempt(request, usual, `${place.name} = ${brief(value)}`))) continue;
    left[share]--;
    if (!/GET|HEAD/.test(route.method)) usuals.clear();
  }
  if (route.isDocumented && tally.accepted === 0) {
    const usual = await route.usual(things, '', surroundings);
    const answer = await attempt(usualValue(route.schema, [], usual), usual, 'the usual request');
    if (!isAccepted(answer)) tally.faults.push(`Even its usual request gets ${answer.status} ${answer.text}`);
  }
  return tally;
}

test('values that once gave a 500 or wedged a workflow are refused by name', async (t) => {
  const deep = nested(50_000);
  const episodes = '/coppice/v1/episodes';
  const rollouts = '/coppice/v1/rollouts';
  const tasks = [await things.task()];
  const onQueue = (taskQueue) => ({ tasks, policy: { type: 'activity', taskQueue } });
  const build = `/v2${(await things.build()).path}`;
  const wrong = Array(200_000).fill(0);
  for (const [name, path, body, cause, headers] of [
    ['deep metadata', episodes, { task: { ...lightTask, metadata: deep } }, /^task\.metadata.*nested/],
    [
      'deep parameters',
      rollouts,
      { tasks, policy: { ...chat.policy, parameters: { deep } } },
      /^policy\.param.*nested/,
    ],
    ['a deep create', '/sandboxes', { templateID: 'base', network: { deep } }, /nested/, { 'idempotency-key': 'k' }],
    ['many wrong items', build, { steps: [{ type: 'RUN', args: wrong }] }, /^steps\.0\.args\.0: /],
    ['many, far in', build, { steps: [{ type: 'RUN', args: [...Array(2000).fill(''), ...wrong] }] }, /too many wrong/],
    ['a reserved queue', rollouts, onQueue('/_sys/a'), /^policy\.taskQueue: /],
    ['an internal queue', rollouts, onQueue('temporal-sys-per-ns-tq'), /^policy\.taskQueue: /],
    ['half of a pair', episodes, { task: { ...lightTask, template: '\ud800' } }, /^task\.template.*surrogate/],
  ]) {
    await t.test(name, async () => {
      const { status, text } = await send(local, { method: 'POST', path }, { body, headers });
      assert.equal(status, 400, text);
      assert.match(JSON.parse(text).message, cause);
    });
  }
});

test('an upgrade that is sent behind an unanswered request ends only its connection', async () => {
  const socket = connect(local.port, '127.0.0.1').on('error', () => {});
  const head = 'GET /coppice/v1/info HTTP/1.1\r\nhost: x\r\n';
  socket.resume().write(`${head}\r\n${head}connection: upgrade\r\nupgrade: websocket\r\n\r\n`);
  await new Promise((resolve) => socket.once('close', resolve));
  await local.call('GET', '/health');
  assert.equal(local.pidOf('api'), firstPids[0]);
});

test("what the guest's kernel refuses is the caller's fault, and not a 500", async () => {
  const { sandboxID, envdAccessToken } = await things.sandbox();
  const headers = { 'e2b-sandbox-id': sandboxID, 'x-access-token': envdAccessToken };
  const move = '/filesystem.Filesystem/Move';
  const answers = [];
  for (const [path, body] of [
    [move, { source: '/home/user', destination: '/' }],
    [move, { source: '/home/user', destination: '/proc/user' }],
    [move, { source: '/home/user', destination: '/etc' }],
    ['/filesystem.Filesystem/Remove', { path: '/proc/version' }],
    ['/files?path=/sys/new', 'x'],
  ]) {
    answers.push(await send(local, { method: 'POST', path }, { body, headers }));
  }
  assert.deepEqual(
    answers.map(({ status }) => status),
    [400, 400, 409, 403, 403],
    inspect(answers),
  );
});

async function check(some) {
  const faults = [];
  for (const route of some) {
    tallies.set(route, await exercise(route));
    faults.push(...tallies.get(route).faults.map((fault) => `${route.name}, ${fault}`));
  }
  assert.ok(faults.length === 0, `With TEST_SEED=${seed}:\n${faults.join('\n')}`);
}

for (const route of routes.filter(({ isDocumented }) => isDocumented)) {
  test(`${route.isEnvd ? 'envd ' : ''}${route.name}`, () => check([route]));
}

test('HEAD and the console', () => check(routes.filter(({ isDocumented }) => !isDocumented)));

test('every route was tried, and a fair share of the requests was accepted', (t) => {
  assert.equal([...tallies].filter(([{ isEnvd }, { sent }]) => !isEnvd && sent > 0).length, registered.length);
  const documented = [...tallies].filter(([{ isDocumented }]) => isDocumented);
  const [sent, accepted] = ['sent', 'accepted'].map((key) => documented.reduce((sum, [, one]) => sum + one[key], 0));
  t.diagnostic(`${accepted} of ${sent} requests to ${documented.length} routes were accepted`);
  assert.ok(accepted >= sent / 6);
});

test('no process was restarted, and no workflow task failed', async () => {
  assert.deepEqual(
    processes.map((name) => local.pidOf(name)),
    firstPids,
  );
  assert.ok(firstPids.every(Boolean));
  const failures = await local.withTemporal(async (temporal) => {
    const found = [];
    for await (const { workflowId, runId } of temporal.workflow.list()) {
      const { events } = await temporal.workflow.getHandle(workflowId, runId).fetchHistory();
      for (const { workflowTaskFailedEventAttributes: failed } of events) {
        // A healthy workflow meets this one, if an event arrives as it closes.
        if (failed && failed.failure?.message !== 'UnhandledCommand') {
          found.push(`${workflowId}: ${brief(failed.toJSON())}`);
        }
      }
    }
    return found;
  });
  assert.deepEqual(failures, []);
});
