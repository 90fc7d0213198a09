/** Guests that misbehave, each beside one that does not; and callers without the right credentials. */
import assert from 'node:assert/strict';
import { execFileSync } from 'node:child_process';
import { once } from 'node:events';
import { mkdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { after, before, test } from 'node:test';
import { connect, createServer } from 'node:tls';
import { historyToJSON } from '@temporalio/common/lib/proto-utils';
import { Template } from 'e2b';
import { HostClient } from '../../dist/api/host-client.js';
import { apiSide, hostSide } from '../../dist/domain/http/host-link.js';
import { Keys } from '../../dist/domain/keys.js';
import { Filesystem } from '../../dist/host/server/envd/gen/filesystem_pb.js';
import { Process } from '../../dist/host/server/envd/gen/process_pb.js';
import { sh } from '../support/client.js';
import { requireIsolation } from '../support/isolate.js';
import { Local } from '../support/local.js';
import { scratchFolder } from '../support/processes.js';
import { registeredRoutes } from '../support/routes.js';
import { sleep, until } from '../support/wait.js';

const apiKeys = ['1', '2'].map((digit) => `e2b_${digit.repeat(40)}`);
const secret = 'a secret that no log or history may hold';
const settings = {
  COPPICE_API_KEY: apiKeys.join(),
  COPPICE_SECRET: secret,
  COPPICE_LOG_LEVEL: 'debug',
  COPPICE_BASE_MEMORY_MB: '256',
};
const dataDir = scratchFolder();
const disk = join(dataDir, 'hosts');
let local;
let neighbour;

before(async () => {
  requireIsolation();
  mkdirSync(disk);
  execFileSync('mount', ['-t', 'tmpfs', '-o', 'size=1200m', 'disk', disk]);
  local = await Local.start(settings, dataDir);
  neighbour = await local.create();
});
after(() => local?.destroy(() => execFileSync('umount', ['--lazy', disk])));

/** The neighbour runs commands, and writes to its disk, for as long as `work` takes. */
async function besideNeighbour(work) {
  let isOver = false;
  const working = work().finally(() => (isOver = true));
  working.catch(() => {});
  for (let round = 0; !isOver || round < 3; round++, await sleep(200)) {
    assert.equal(await sh(neighbour, `echo ${round} > own${round}; sync; cat own${round}`), String(round));
  }
  await working;
  assert.equal((await local.record(neighbour)).health, 'ok');
}

const misbehaviours = {
  panics: ['echo c > /proc/sysrq-trigger', ({ recoveries }) => /panicked/.test(recoveries[0]?.reason)],
  // It freezes its own init.
  hangs: [
    'mkdir /sys/fs/cgroup/x; echo 1 > /sys/fs/cgroup/x/cgroup.procs; echo 1 > /sys/fs/cgroup/x/cgroup.freeze',
    ({ health }) => health === 'unresponsive',
  ],
  'fork-bombs': [
    'f() { f | f & }; f; sleep 600',
    ({ health }) => ['unresponsive', 'too many processes', 'out of memory'].includes(health),
  ],
  'fills its disk': ['fallocate -l 9G /full; cat /dev/zero > /rest', ({ health }) => health === 'disk full'],
  "fills the host's disk": ['dd if=/dev/zero of=/full bs=4M oflag=direct', ({ health }) => health === 'host disk full'],
};

for (const [what, [script, isSaid]] of Object.entries(misbehaviours)) {
  test(`a guest that ${what} harms only itself, is shown as such, and can be rolled back`, () =>
    besideNeighbour(async () => {
      const sandbox = await local.create();
      await sh(sandbox, 'echo before > mark');
      const { snapshotId } = await sandbox.createSnapshot();
      sh(sandbox, `rm /home/user/mark; ${script}`, { user: 'root' }).catch(() => {});
      await until('its record says so', async () => isSaid(await local.record(sandbox)));
      await local.call('POST', `/coppice/v1/sandboxes/${sandbox.sandboxId}/rollback`, { snapshotID: snapshotId });
      assert.deepEqual([await sh(sandbox, 'cat mark'), (await local.record(sandbox)).health], ['before', 'ok']);
      assert.ok(await sandbox.kill());
    }));
}

test('a guest that floods its output and its console grows nothing on the host, and can be killed', () =>
  besideNeighbour(async () => {
    const rssMb = () =>
      Number(/VmRSS:\s+(\d+)/.exec(readFileSync(`/proc/${local.pidOf('host-local-1')}/status`, 'utf8'))[1]) / 1024;
    const sandbox = await local.create();
    const before = rssMb();
    const flood = await sandbox.commands.run('yes > /dev/console & exec cat /dev/zero', {
      background: true,
      user: 'root',
      timeoutMs: 0,
    });
    await flood.disconnect();
    const writtenMb = async () =>
      Number(/wchar: (\d+)/.exec(await sh(sandbox, `cat /proc/${flood.pid}/io`, { user: 'root' }))[1]) / 2 ** 20;
    await until('32 MiB have been drawn', async () => (await writtenMb()) > 32);
    assert.ok(rssMb() < before + 100, `from ${before} to ${rssMb()} MiB`);
    assert.ok(await sandbox.kill());
    await until('its VMM has gone', () => local.vms().length === 1);
  }));

test("every route refuses a caller with no key, a wrong one, or a sandbox's token; both keys work", async () => {
  const other = await local.call('POST', '/v2/sandboxes', {
    templateID: 'base',
    network: { allowPublicTraffic: false },
  });
  const { envdAccessToken: token, trafficAccessToken } = other;
  const attempts = [
    {},
    { 'x-api-key': `e2b_${'3'.repeat(40)}` },
    { 'x-api-key': apiKeys.join() },
    { 'x-api-key': token, 'x-access-token': token, authorization: `Bearer ${token}` },
  ];
  const routes = await registeredRoutes();
  const open = new Set();
  for (const [method, pattern] of routes.filter(([name]) => name !== 'TRACE')) {
    const path = pattern.replace(/:[\w|:]+|\*/g, neighbour.sandboxId);
    for (const headers of attempts) {
      const { status } = await fetch(local.url + path, { method, headers, redirect: 'manual' });
      // An upload's proof is the signature in its URL.
      if (status !== (method === 'PUT' && pattern.endsWith('/files/:hash') ? 403 : 401)) open.add(pattern);
    }
  }
  assert.ok(routes.length > 50, `only ${routes.length} routes were found`);
  // The console's own files hold no data.
  assert.deepEqual(
    [...open].filter((path) => !/^\/console(\/\w+\.(js|css))?$/.test(path)),
    ['/health'],
  );
  for (const key of apiKeys) await local.call('GET', '/v2/sandboxes', undefined, { 'x-api-key': key });

  const [fork] = await local.call('POST', `/sandboxes/${other.sandboxID}/fork`, {});
  const calls = [Process, Filesystem].flatMap(({ typeName, methods }) =>
    methods.map(({ name }) => ['POST', `/${typeName}/${name}`]),
  );
  for (const [method, path] of [
    ...calls,
    ...['GET', 'POST'].map((name) => [name, '/files?path=/etc/hosts']),
    ['GET', '/envs'],
    ['GET', '/metrics'],
  ]) {
    for (const headers of [{}, { 'x-access-token': token }, { 'x-api-key': apiKeys[0] }]) {
      const { status } = await fetch(local.url + path, {
        method,
        headers: { ...headers, 'e2b-sandbox-id': fork.sandbox.sandboxID },
      });
      assert.equal(status, 401, `${method} ${path}`);
    }
  }
  const toPort = {
    'e2b-sandbox-id': fork.sandbox.sandboxID,
    'e2b-sandbox-port': '80',
    'e2b-traffic-access-token': trafficAccessToken,
  };
  assert.equal((await fetch(local.url, { headers: toPort })).status, 403);
});

test('the API and a host each refuse a peer without the secret, or with the key of another host', async () => {
  const right = new Keys(secret);
  const wrong = new Keys('another secret');
  const shake = (options) => {
    const socket = connect({ host: '127.0.0.1', port: local.port + 3, ...options });
    return once(socket, 'secureConnect').finally(() => socket.destroy());
  };
  await shake(apiSide(right, 'local-1'));
  for (const options of [apiSide(wrong, 'local-1'), apiSide(right, 'local-2'), { rejectUnauthorized: false }]) {
    await assert.rejects(shake(options));
  }
  const plain = await fetch(`http://127.0.0.1:${local.port + 3}/sandboxes`).catch(() => undefined);
  assert.ok(!plain?.ok);

  const answer = (socket) => socket.once('data', () => socket.end('HTTP/1.1 200 OK\r\ncontent-length: 1\r\n\r\n7'));
  const ask = async (keys) => {
    const server = createServer(hostSide(keys, 'h'), answer).listen(0, '127.0.0.1');
    await once(server, 'listening');
    const fleet = { recent: async () => [{ hostId: 'h', url: `http://127.0.0.1:${server.address().port}` }] };
    return new HostClient(fleet, right, 5).query('h', '/').finally(() => server.close());
  };
  assert.equal(await ask(right), 7);
  await assert.rejects(ask(wrong), /another COPPICE_SECRET/);
});

test('no key, token, password or environment value is in a history or a log, and the rest is readable', async () => {
  const planted = ['planted-at-create', 'planted-in-command', 'planted-in-template', 'planted-password'];
  const { cpuCount, memoryMB } = await neighbour.getInfo();
  const build = (template) => Template.build(template, 'planted', { ...local.options, cpuCount, memoryMB });
  await build(Template().fromTemplate('base').setEnvs({ T: planted[2] }).runCmd('test -n "$T"'));
  await assert.rejects(build(Template().fromImage('127.0.0.1:1/private', { username: 'u', password: planted[3] })));
  await assert.rejects(
    build(Template().fromTemplate('base').runCmd(`echo ${planted[2]}; false`)),
    new RegExp(planted[2]),
  );
  const options = {
    envs: { A: planted[0] },
    metadata: { note: 'plain-to-see' },
    network: { allowPublicTraffic: false },
  };
  const sandbox = await local.create(options, 'planted');
  const [child] = await local.fork(sandbox);
  await child.pause();
  assert.equal(
    await sh(await local.connect(child.sandboxId), 'echo $A $B', { envs: { B: planted[1] } }),
    planted.slice(0, 2).join(' '),
  );
  await child.createSnapshot();
  await local.request('POST', '/v2/sandboxes', { templateID: 'missing', envVars: options.envs });

  const histories = await local.withTemporal(async (temporal) => {
    const texts = [];
    for await (const { workflowId, runId } of temporal.workflow.list()) {
      const json = historyToJSON(await temporal.workflow.getHandle(workflowId, runId).fetchHistory());
      texts.push(
        json,
        ...[...json.matchAll(/"data": ?"([^"]+)"/g)].map(([, data]) => Buffer.from(data, 'base64').toString()),
      );
    }
    return texts.join('\n');
  });
  assert.match(histories, /plain-to-see/);
  const keys = new Keys(secret);
  const tokens = [sandbox, child].flatMap(({ sandboxId }) => [keys.envdToken(sandboxId), keys.trafficToken(sandboxId)]);
  const found = (text) => [...planted, ...apiKeys, secret, ...tokens].filter((value) => text.includes(value));
  assert.deepEqual({ histories: found(histories), logs: found(local.logs()) }, { histories: [], logs: [] });
});
