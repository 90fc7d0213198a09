/** Real guests in a machine of the test's own, whose forward policy is Docker's, beside a stand-in for the world. */
import assert from 'node:assert/strict';
import { execFile, execFileSync } from 'node:child_process';
import { once } from 'node:events';
import { createServer } from 'node:net';
import { after, afterEach, before, test } from 'node:test';
import { promisify } from 'node:util';
import { sh } from '../support/client.js';
import { Local } from '../support/local.js';
import { until } from '../support/wait.js';
import { dnsAddress, machineAddress, probeScript, reachable, startWorld } from '../support/world.js';

const a = '198.51.100.10';
const b = '198.51.100.11';
const far = '198.51.100.200';
const store = '198.51.100.30';
const mirror = '10.50.0.5';
const modelServer = '10.60.0.5';
/** The machine's own, in a range that is allowed. */
const besideMirror = '10.50.0.77';
const privateAddresses = ['10.9.9.9', '172.16.0.9', '192.168.0.9', '100.64.0.9', '169.254.169.254'];
const names = {
  'a.test': a,
  'b.test': b,
  'deep.sub.wild.test': far,
  'wild.test': b,
  'notwild.test': b,
  'inside.wild.test': privateAddresses[0],
};
const at = (...hosts) => hosts.map((host) => `${host}:8080`);
const everywhere = '0.0.0.0/0';

/** Names come last, since looking one up can open its address. */
const open = [...at(a, b, far, mirror, modelServer), `udp:${a}:8080`, `udp:${b}:8080`];
const named = at('a.test', 'b.test', 'deep.sub.wild.test', 'wild.test', 'notwild.test');
const forbidden = [
  ...at(...privateAddresses, machineAddress, besideMirror, store, '2001:db8::1', '2001:db8::2', 'inside.wild.test'),
  ...[`${modelServer}:8081`, `${store}:8081`, `udp:${privateAddresses[0]}:8080`],
];

const run = (...command) => execFileSync(command[0], command.slice(1), { encoding: 'utf8' });
const machineState = () => [
  run('nft', '--stateless', 'list', 'ruleset'),
  run('ip', 'route'),
  run('ip', '-brief', 'link'),
];
let world;
let local;
let stateBefore;

before(async () => {
  world = await startWorld([a, b, far, store, mirror, modelServer, ...privateAddresses], names);
  await once(
    createServer((socket) => socket.on('error', () => {}).pipe(socket))
      .listen(8080, '::')
      .unref(),
    'listening',
  );
  run('ip', 'address', 'add', besideMirror, 'dev', 'lo');
  run('iptables-nft', '-P', 'FORWARD', 'DROP');
  run('iptables-nft', '-A', 'FORWARD', '-i', 'docker0', '-j', 'ACCEPT');
  // A port that Docker has published, which leads from the machine's address to another.
  run(
    'iptables-nft',
    ...`-t nat -A PREROUTING -d ${machineAddress} -p tcp --dport 8082 -j DNAT --to ${a}:8080`.split(' '),
  );
  stateBefore = machineState();
  local = await Local.start({
    COPPICE_HOSTS: '2',
    COPPICE_NETWORK_DNS: dnsAddress,
    COPPICE_NETWORK_ALLOW: `10.50.0.0/16,${modelServer}:8080`,
    COPPICE_S3_ENDPOINT: `http://${store}:8080`,
  });
});
afterEach(() => local.supervisor.hasExited || local.killAll());
after(() => Promise.all([local?.destroy(), world?.stop()]));

const everything = [...open, ...named];
const without = (...hosts) => everything.filter((target) => !hosts.some((host) => target.includes(`${host}:`)));
const cases = [
  { network: {}, reaches: everything },
  { network: { allow_internet_access: false }, reaches: [] },
  { network: { denyOut: [a, '198.51.100.128/25'] }, reaches: without(a, far, 'a.test', 'deep.sub.wild.test') },
  { network: { allowOut: [a, '198.51.100.128/25'], denyOut: [everywhere] }, reaches: [...at(a, far), `udp:${a}:8080`] },
  {
    network: { allowOut: ['A.test', '*.wild.test'], denyOut: [everywhere] },
    reaches: at('a.test', 'deep.sub.wild.test'),
  },
  { network: { allowOut: [everywhere, '::/0', '*', ...privateAddresses], denyOut: [everywhere] }, reaches: everything },
];

/** Addresses that an allowed name has opened stay open, so those are judged only before any lookup. */
async function check(sandbox, { network, reaches }, when) {
  const hasLookedUp = when !== 'at first' && network.allowOut?.includes('A.test');
  const targets = hasLookedUp
    ? everything.filter((target) => !target.includes(a) && !target.includes(far))
    : everything;
  assert.deepEqual(
    await reachable(sandbox, [...targets, ...forbidden]),
    reaches,
    `${when}: ${JSON.stringify(network)}`,
  );
}

test('the machine itself reaches every stand-in, so a guest that does not has been stopped', async () => {
  const targets = [...open, ...forbidden].filter((target) => !target.includes('.test'));
  const { stdout } = await promisify(execFile)('bash', ['-c', probeScript(targets)]);
  assert.deepEqual(stdout.trim().split('\n'), targets);
});

test('each rule allows and blocks: at first, in a fork and its source, on another host, and after a live change', async () => {
  const moved = [];
  await local.call('POST', '/coppice/v1/hosts/local-2/drain');
  await until('the API knows', async () =>
    (await local.call('GET', '/coppice/v1/hosts')).some(({ state }) => state === 'draining'),
  );
  for (const rules of cases) {
    const { sandboxID } = await local.call('POST', '/v2/sandboxes', { templateID: 'base', network: rules.network });
    const sandbox = await local.connect(sandboxID);
    await check(sandbox, rules, 'at first');
    const [child] = await local.fork(sandbox);
    await Promise.all([check(sandbox, rules, 'in the source'), check(child, rules, 'in the fork')]);
    await Promise.all([sandbox.kill(), child.pause()]);
    moved.push({ sandboxId: child.sandboxId, hostId: (await local.record(child, 'durable')).hostId });
  }
  assert.deepEqual(new Set(moved.map(({ hostId }) => hostId)), new Set(['local-1']));
  await local.call('DELETE', '/coppice/v1/hosts/local-2/drain');
  await local.call('POST', '/coppice/v1/hosts/local-1/drain');
  await until('the API knows', async () =>
    (await local.call('GET', '/coppice/v1/hosts')).some(
      ({ hostId, state }) => hostId === 'local-1' && state === 'draining',
    ),
  );
  for (const [index, { sandboxId }] of moved.entries()) {
    const sandbox = await local.connect(sandboxId);
    assert.equal((await local.record(sandbox)).hostId, 'local-2');
    await check(sandbox, cases[index], 'on the other host');
    const next = cases[(index + 1) % cases.length];
    await local.call('PUT', `/sandboxes/${sandboxId}/network`, next.network);
    await check(sandbox, next, 'after a change');
    const [child] = await local.fork(sandbox);
    await check(child, next, 'in a fork after a change');
    assert.deepEqual((await child.getInfo()).network?.allowOut ?? [], next.network.allowOut ?? []);
    await Promise.all([sandbox.kill(), child.kill()]);
  }
  await local.call('DELETE', '/coppice/v1/hosts/local-1/drain');
});

test('a guest reaches no other sandbox, no published port and no service of the cluster', async () => {
  const listener = await local.create();
  const prober = await local.create();
  const server = "import socket; s = socket.create_server(('', 8080))\nwhile 1: s.accept()[0].send(b'x')";
  await listener.commands.run('python3 -c "$S"', { background: true, timeoutMs: 0, envs: { S: server } });
  await until('it listens', async () => (await reachable(listener, at('10.192.0.2'))).length === 1);
  const slots = run('ip', 'route').match(/^248\.\S+/gm);
  const services = [0, 1, 2, 3].flatMap((offset) =>
    [machineAddress, '10.192.0.1'].map((host) => `${host}:${local.port + offset}`),
  );
  const targets = [...at(...slots, '10.192.0.2', '248.64.0.1'), `${machineAddress}:8082`, ...services];
  assert.deepEqual(await reachable(prober, [...targets, ...at(a)]), at(a));
});

test('with no network, no name leaves the host; with a list, only its names do, also after the worker restarts', async () => {
  const closed = await local.create({ allowInternetAccess: false });
  const listed = await local.create({ network: { allowOut: ['a.test', 'b.test'], denyOut: [everywhere] } });
  assert.deepEqual(await reachable(listed, at('a.test')), at('a.test'));
  await local.killAndAwaitRestart(`host-${(await local.record(listed)).hostId}`);
  for (const sandbox of [closed, listed]) {
    assert.deepEqual(await reachable(sandbox, [...at('secret.leak.test', far), `${dnsAddress}:53`]), []);
  }
  assert.deepEqual(await reachable(listed, at(a)), at(a));
  assert.match(await sh(listed, 'RES_OPTIONS=use-vc getent ahostsv4 b.test'), new RegExp(`^${b} `));
  assert.match(world.servers.stdout, /asked b\.test/);
  assert.doesNotMatch(world.servers.stdout, /leak/);
});

test('a bad rule is refused by name, and changes nothing', async () => {
  const sandbox = await local.create({ network: { denyOut: [a] } });
  const faults = [
    [{ allowOut: ['a.test'] }, /only while denyOut has 0\.0\.0\.0\/0/],
    [{ denyOut: ['a.test'] }, /denyOut\.0: must be an IP address/],
    [{ allowOut: ['1.2.3.4 }; flush ruleset'], denyOut: [everywhere] }, /allowOut\.0/],
    [{ allowOut: ['1.2.3.999'], denyOut: [everywhere] }, /allowOut\.0/],
    [{ denyOut: Array.from({ length: 1025 }, (_, i) => `1.1.${i >> 8}.${i & 255}`) }, /1024/],
  ];
  for (const [network, cause] of faults) {
    const { status, body } = await local.request('PUT', `/sandboxes/${sandbox.sandboxId}/network`, network);
    assert.equal(status, 400);
    assert.match(body.message, cause);
  }
  assert.deepEqual(await reachable(sandbox, at(a, b)), at(b));
  await sandbox.updateNetwork({ denyOut: ['198.51.100.11/24', '198.51.100.0/25', a] });
  assert.deepEqual(await reachable(sandbox, at(a, far, mirror)), at(mirror));
});

test("Ctrl-C leaves the machine's rules, routes and interfaces as they were", async () => {
  assert.notDeepEqual(machineState(), stateBefore);
  await local.supervisor.kill('SIGINT');
  await until('nothing is left', () => assert.deepEqual(machineState(), stateBefore) ?? true, 10_000);
});
