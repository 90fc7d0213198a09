/** Teams on one real cluster: what each can see, and what it may use. */
import assert from 'node:assert/strict';
import { execFileSync } from 'node:child_process';
import { after, before, test } from 'node:test';
import { Template } from 'e2b';
import { controlRoutes } from '../support/awkward/control-routes.js';
import { usualValue } from '../support/awkward/places.js';
import { send } from '../support/awkward/send.js';
import { lightTask, Things } from '../support/awkward/things.js';
import { build, RawBuild, stepsRun } from '../support/builds.js';
import { Client, sh } from '../support/client.js';
import { Local } from '../support/local.js';
import { coppiceCommand, runToEnd } from '../support/processes.js';
import { allResults, rlClient } from '../support/rl.js';
import { openApiDocument, registeredRoutes } from '../support/routes.js';
import { until } from '../support/wait.js';

const routes = new Map(controlRoutes(await registeredRoutes()).map((route) => [route.name, route]));
const operations = Object.entries((await openApiDocument()).paths).flatMap(([path, methods]) =>
  Object.entries(methods).map(([method, { security }]) => ({
    route: routes.get(`${method.toUpperCase()} ${path}`),
    security,
  })),
);
const forAdmins = /^\/coppice\/v1\/(hosts|check|gc|teams|keys|reseal)\b/;

let local;
let red;
let blue;
/** Those of `base`, which all teams have. */
let sharedIds;
before(async () => {
  local = await Local.start();
  [red, blue] = [await local.addTeam('red'), await local.addTeam('blue')];
  sharedIds = JSON.stringify(await local.call('GET', '/templates'));
});
after(() => local?.destroy());

const idsIn = (text) =>
  [...text.matchAll(/"(?:id|\w+I[dD])":"([\w-]{16,})"/g)].map(([, id]) => id).filter((id) => !sharedIds.includes(id));

const jsonOf = ({ status, text }) => (status < 300 && /^[[{]/.test(text) ? JSON.parse(text) : undefined);

/** The ids that a client has been told, from now on. */
function learnIds(client) {
  const ids = new Set();
  const request = client.request.bind(client);
  client.request = async (...args) => {
    const answer = await request(...args);
    if (args[0] === 'POST') for (const id of idsIn(JSON.stringify(answer.body ?? ''))) ids.add(id);
    return answer;
  };
  return ids;
}

/** Sends each operation's usual request, which names the owner's things, with the keys of others. */
async function tryEveryRoute(owner, others, andAsOwner) {
  const ownIds = learnIds(owner);
  const things = new Things(owner);
  await Promise.all(['sandbox', 'build', 'secret', 'volume', 'webhook'].map((name) => things[name]()));
  await Promise.all(['snapshot', 'episode', 'finishedRollout'].map((name) => things[name]()));
  const faults = [];
  for (const { route, security } of operations) {
    if (security?.length === 0 || forAdmins.test(route.path)) continue;
    const usual = {
      ...(await route.usual(things, '', {})),
      'body.instruction': 'x',
      'body.verifier': { command: 'true' },
    };
    const request = usualValue(route.schema, [], usual);
    const sent = JSON.stringify(request);
    const namesOwners =
      route.path.includes('{') || (/templates\/tags|(episodes|rollouts)$/.test(route.path) && route.method !== 'GET');
    for (const other of others) {
      const authorization = security && `Bearer ${(await other.volume()).token}`;
      const { status, text } = await send(other.local, route, {
        ...request,
        headers: authorization && { authorization },
      });
      const leaked = [...ownIds].filter((id) => (status < 300 || !sent.includes(id)) && text.includes(id));
      if (leaked.length > 0 || (namesOwners ? status !== 404 : status >= 300)) {
        faults.push(`${route.name}: ${status} ${text.slice(0, 300)}`);
      }
      if (/^POST (\/v2)?\/sandboxes$/.test(route.name)) await other.local.killAll();
    }
    // Which shows that the 404 was for the key, and that a team other than the default can use the route.
    if (!andAsOwner) continue;
    const answer = await send(owner, route, request);
    const call = async (method, path, body, headers) => jsonOf(await send(owner, { method, path }, { body, headers }));
    if (answer.status >= 300) faults.push(`${route.name}, as its owner: ${answer.status} ${answer.text}`);
    else await route.sequel?.(call, jsonOf(answer), usual);
  }
  assert.deepEqual(faults, []);
  assert.ok(ownIds.size > 8);
  return things;
}

test("every documented route answers 404 to another team's ids, and shows none of them", async () => {
  const open = operations.filter(({ security }) => security?.length === 0).map(({ route }) => route.name);
  assert.deepEqual(open, ['GET /health', 'PUT /templates/{id}/files/{hash}']);
  await tryEveryRoute(red, [new Things(blue), new Things(local)], true);
});

test("so it does for the default team's, which were stored with no owner", () =>
  tryEveryRoute(local, [new Things(blue)], false));

test('only an administrator reaches hosts, collection, teams and keys', async () => {
  const guarded = operations.filter(({ route }) => forAdmins.test(route.path));
  const ofDefault = new Client(local.url, (await local.call('POST', '/coppice/v1/keys')).key);
  assert.ok(guarded.length > 15);
  for (const { route } of guarded) {
    for (const client of [red, ofDefault]) {
      assert.equal((await client.request(route.method, route.path.replace('{id}', 'red'))).status, 403, route.name);
    }
  }
  const admin = new Client(local.url, (await local.call('POST', '/coppice/v1/keys', { isAdmin: true })).key);
  assert.equal((await admin.call('GET', '/coppice/v1/hosts')).length, 1);
});

test("another team's ids are no use in a body, a query or a header either", async () => {
  const own = new Things(blue);
  const theirs = new Things(red);
  const snapshot = await theirs.snapshot();
  const { sandboxID } = await theirs.sandbox();
  const { templateID } = await red.call('GET', `/templates/aliases/${snapshot}`);
  const task = await theirs.task();
  const files = await theirs.taskFiles();
  const { name: volume } = await theirs.volume();
  const { rolloutId, episodeId } = await theirs.finishedRollout();
  const mine = await own.finishedRollout();
  const mySandbox = await own.sandbox();
  const taskOn = (environment) => ({ name: 't', instruction: '', environment, verifier: { command: 'true' } });
  for (const [status, method, path, body] of [
    ...[snapshot, `red/${snapshot}`, templateID].map((name) => [404, 'POST', '/sandboxes', { templateID: name }]),
    [400, 'POST', '/sandboxes', { templateID: 'base', volumeMounts: [{ name: volume, path: '/data' }] }],
    [404, 'POST', `/coppice/v1/sandboxes/${mySandbox.sandboxID}/rollback`, { snapshotID: templateID }],
    [404, 'POST', `/v2${(await RawBuild.request(blue, 'copy')).path}`, { fromTemplate: templateID }],
    [404, 'POST', '/coppice/v1/tasks', taskOn({ template: templateID })],
    [400, 'POST', '/coppice/v1/tasks', taskOn({ template: 'base', files })],
    [400, 'POST', '/coppice/v1/tasks', taskOn({ template: 'base', volumes: [{ name: volume, path: '/data' }] })],
    [404, 'POST', '/coppice/v1/episodes', { task: { ...lightTask, template: templateID } }],
    [404, 'POST', `/coppice/v1/episodes/${mine.episodeId}/grade`, { tests: { tasks: [task] } }],
    [404, 'POST', `/coppice/v1/rollouts/${mine.rolloutId}/regrade`, { tests: { tasks: [task] } }],
    [404, 'GET', `/coppice/v1/rollouts/${mine.rolloutId}/compare/${rolloutId}`],
    [404, 'GET', `/coppice/v1/episodes?rollout=${rolloutId}`],
    [
      403,
      'POST',
      '/coppice/v1/rollouts',
      { tasks: [await own.task()], policy: { type: 'activity', taskQueue: 'red.policy' } },
    ],
  ]) {
    const answer = await blue.request(method, path, body);
    assert.equal(answer.status, status, `${method} ${path} ${JSON.stringify(body)}: ${answer.body?.message}`);
  }
  for (const path of [
    `/snapshots?sandboxID=${sandboxID}`,
    `/snapshots?name=${templateID}`,
    `/coppice/v1/episodes?root=${episodeId}`,
  ]) {
    assert.deepEqual([(await blue.call('GET', path)).length, (await red.call('GET', path)).length], [0, 1], path);
  }
  const routing = { 'e2b-sandbox-id': sandboxID, 'x-access-token': mySandbox.envdAccessToken };
  assert.equal((await blue.request('GET', '/files?path=/etc/passwd', undefined, routing)).status, 401);
  const keyed = (team) => team.call('POST', '/sandboxes', { templateID: 'base' }, { 'idempotency-key': 'same' });
  assert.notEqual((await keyed(red)).sandboxID, (await keyed(blue)).sandboxID);
  await Promise.all([red, blue, local].map((team) => team.killAll()));
});

test('builds share no cache, and a published template can be used by all and changed by its owner alone', async () => {
  const recipe = () => Template().fromTemplate('base').runCmd('cat /proc/sys/kernel/random/uuid > /home/user/made');
  const steps = async (team, name) => stepsRun((await build(team, recipe(), name)).lines);
  assert.ok((await steps(red, 'tool')).includes('1'));
  assert.ok(!(await steps(red, 'again')).includes('1'));
  assert.ok((await steps(blue, 'tool')).includes('1'));

  const madeIn = async (team, name) => sh(await team.create({}, name), 'cat made');
  const listed = async () =>
    (await blue.call('GET', '/templates')).flatMap(({ names }) => names).filter((name) => /tool|base/.test(name));
  assert.deepEqual((await listed()).sort(), ['base', 'tool']);
  await red.call('PATCH', '/templates/tool', { public: true });
  assert.deepEqual((await listed()).sort(), ['base', 'red/tool', 'tool']);
  assert.equal(await madeIn(blue, 'red/tool'), await madeIn(red, 'tool'));
  assert.notEqual(await madeIn(blue, 'tool'), await madeIn(red, 'tool'));
  for (const name of ['red%2Ftool', 'base']) {
    assert.equal((await blue.request('DELETE', `/templates/${name}`)).status, 403);
    assert.equal((await blue.request('PATCH', `/templates/${name}`, { public: false })).status, 403);
    assert.equal(
      (await blue.request('POST', '/templates/tags', { target: decodeURIComponent(name), tags: ['x'] })).status,
      403,
    );
  }
  await red.call('PATCH', '/templates/tool', { public: false });
  assert.equal((await blue.request('POST', '/sandboxes', { templateID: 'red/tool' })).status, 404);
  await Promise.all([red, blue].map((team) => team.killAll()));
});

const tryCreate = (team) => team.request('POST', '/v2/sandboxes', { templateID: 'base', timeout: 3600 });

test('a team at its quota gets 429 for creates, forks, resumes and episodes, while another goes on', async () => {
  const team = await local.addTeam('small', { maxSandboxes: 2 });
  const [burst, others] = await Promise.all(
    [team, blue].map((each) => Promise.all([1, 2, 3, 4].map(() => tryCreate(each)))),
  );
  assert.deepEqual(burst.map(({ status }) => status).sort(), [201, 201, 429, 429]);
  assert.deepEqual(
    others.map(({ status }) => status),
    [201, 201, 201, 201],
  );
  const refusal = burst.find(({ status }) => status === 429);
  assert.match(refusal.body.message, /Team small has a quota of 2 running sandbox/);
  assert.deepEqual([refusal.body.error_code, refusal.headers.get('retry-after')], ['quota_exceeded', '2']);

  const [first, second] = burst
    .filter(({ status }) => status === 201)
    .map(({ body }) => `/sandboxes/${body.sandboxID}`);
  assert.equal((await team.request('POST', `${first}/fork`)).status, 429);
  assert.equal((await team.request('POST', '/coppice/v1/episodes', { task: lightTask })).status, 429);
  await team.call('POST', `${second}/pause`);
  assert.equal((await team.request('POST', `${first}/fork`, { count: 2 })).status, 429);
  const [{ sandbox: child }] = await team.call('POST', `${first}/fork`);
  assert.equal((await team.request('POST', `${second}/resume`)).status, 429);
  const { usage } = await until('the usage shows', async () => {
    const view = await local.call('GET', '/coppice/v1/teams/small');
    return view.usage.running === 2 && view.usage.paused === 1 && view;
  });
  assert.equal(usage.memoryMb, 2 * (await team.call('GET', first)).memoryMB);
  await team.call('DELETE', `/sandboxes/${child.sandboxID}`);
  await team.call('POST', `${second}/resume`);
  await Promise.all([team, blue].map((each) => each.killAll()));

  const rollout = await rlClient(team).startRollout({
    tasks: [lightTask],
    policy: { type: 'noop' },
    groupSize: 4,
    concurrency: 4,
  });
  assert.deepEqual(
    (await allResults(rollout)).map(({ reward }) => reward),
    [1, 1, 1, 1],
  );
});

test('a quota counts what was running before it, and forgets a sandbox whose workflow was terminated', async () => {
  const team = await local.addTeam('late');
  const { sandboxID } = (await tryCreate(team)).body;
  const { memoryMB } = await team.call('GET', `/sandboxes/${sandboxID}`);
  await until('it is listed', async () => (await team.call('GET', '/coppice/v1/team')).usage.running === 1);
  await local.call('PATCH', '/coppice/v1/teams/late', { maxMemoryMb: memoryMB });
  const refusal = await until('it counts', async () => {
    const { status, body } = await tryCreate(team);
    if (status === 201) await team.call('DELETE', `/sandboxes/${body.sandboxID}`);
    return status === 429 && body;
  });
  assert.match(refusal.message, /MiB of memory/);
  await local.withTemporal((temporal) => temporal.workflow.getHandle(`sandbox-${sandboxID}`).terminate());
  await until('its share is free', async () => (await tryCreate(team)).status === 201);
  await team.killAll();
});

test("an administrator's lists bound the registries and the model endpoints that a team makes the cluster contact", async () => {
  const team = await local.addTeam('fenced', {
    registries: ['Images.test'],
    modelEndpoints: ['http://127.0.0.1:9/v1'],
    privatePorts: true,
  });
  const from = async (fromImage) =>
    (await (await RawBuild.request(team, 'pulled')).start({ fromImage, deferred: true })).status;
  assert.deepEqual(
    [await from('images.test/a'), await from('images.test.other.test/a'), await from('alpine')],
    [202, 403, 403],
  );
  for (const baseUrl of ['http://127.0.0.1:9/v10', 'http://127.0.0.1:9/v1/../admin', 'http://127.0.0.1:90/v1']) {
    const policy = { type: 'chat', baseUrl, model: 'm' };
    assert.equal(
      (await team.request('POST', '/coppice/v1/episodes', { task: lightTask, policy })).status,
      403,
      baseUrl,
    );
    assert.equal(
      (await team.request('POST', '/coppice/v1/rollouts', { tasks: [lightTask], policy })).status,
      403,
      baseUrl,
    );
  }
  const { sandboxID, trafficAccessToken } = (await tryCreate(team)).body;
  const atPort = async (headers) =>
    (await red.request('GET', '/', undefined, { 'e2b-sandbox-id': sandboxID, 'e2b-sandbox-port': '80', ...headers }))
      .status;
  assert.deepEqual([await atPort(), await atPort({ 'e2b-traffic-access-token': trafficAccessToken })], [403, 502]);
  const episode = await rlClient(team).reset(lightTask);
  assert.equal(await atPort({ 'e2b-sandbox-id': (await episode.describe()).sandboxId }), 403);
  await episode.close();
  await team.killAll();
});

test('the command line makes, lists and revokes teams and keys with no restart, and no key is stored', async () => {
  const coppice = async (...args) => {
    const { status, stdout, stderr } = await runToEnd([...coppiceCommand, ...args], local.variables);
    assert.equal(status, 0, stderr);
    return stdout.trim();
  };
  await coppice('teams', 'add', 'vision', '--max-cpus', '8', '--registries', '');
  const team = new Client(local.url, await coppice('keys', 'add', 'vision', '--name', 'nightly'));
  const status = async () => (await team.request('GET', '/v2/sandboxes')).status;
  assert.equal(await status(), 200);
  assert.match(await coppice('teams'), /^vision +active +any +8 +any +none +any$/m);
  assert.match(
    await coppice('teams', 'set', 'vision', '--max-cpus', 'any', '--max-sandboxes', '3'),
    /vision +active +3 +any/,
  );
  assert.match(await coppice('teams', 'usage', 'vision'), /running sandboxes +0 +3/);
  await coppice('teams', 'revoke', 'vision');
  assert.equal(await status(), 401);
  await coppice('teams', 'restore', 'vision');
  assert.equal(await status(), 200);

  const filesWith = (text) =>
    execFileSync('sh', ['-c', 'grep -rlF "$0" store/teams logs || true', text], {
      cwd: local.dataDir,
      encoding: 'utf8',
    });
  assert.match(filesWith('nightly'), /teams\/keys/);
  assert.equal(filesWith(team.options.apiKey.slice(4)), '');
  const { keyId } = JSON.parse(await coppice('keys', 'ls', '--json')).find(({ name }) => name === 'nightly');
  await coppice('keys', 'revoke', keyId);
  assert.equal(await status(), 401);
});
