/** Secrets, header rules and rules by name, with real guests and a real TLS server. */
import assert from 'node:assert/strict';
import { execFile } from 'node:child_process';
import { randomBytes } from 'node:crypto';
import { readFileSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import { after, afterEach, before, test } from 'node:test';
import { promisify } from 'node:util';
import { Secret, Template } from 'e2b';
import { randomId } from '../../dist/domain/keys.js';
import { StorageClient } from '../../dist/storage/daemon/client.js';
import { hostPaths } from '../../dist/storage/host-paths.js';
import { build } from '../support/builds.js';
import { sh } from '../support/client.js';
import { coppiceCommand, runToEnd, scratchFolder } from '../support/processes.js';
import { rlClient } from '../support/rl.js';
import { findingsOf, requireAllPassed, runSelfTest } from '../support/selftest.js';
import { sitesAddress, startSites } from '../support/sites.js';
import { startTwoHosts } from '../support/two-hosts.js';
import { until } from '../support/wait.js';

const needsLocal = { skip: process.env.TEST_HOSTS === 'emulated' && 'SKIPPED: the hosts are in machines of their own' };
const folder = scratchFolder();
const newValue = () => randomBytes(16).toString('hex');
const setting = (headers) => [{ transform: { headers } }];
const bearer = (name) => ({ 'api.test': setting({ Authorization: `Bearer ${Secret.fill(name)}` }) });
const only = (...allowOut) => ({ allowOut, denyOut: ['0.0.0.0/0'] });

let sites;
let cluster;
before(async () => {
  sites = await startSites(
    folder,
    ['api.test', 'neighbour.test', 'a.wild.test', 'b.c.wild.test'],
    ['forged.wild.test'],
  );
  cluster = await startTwoHosts(sites.variables);
});
afterEach(() => cluster.killAll());
after(async () => {
  await cluster?.destroy();
  rmSync(folder, { recursive: true });
});

async function addSecret(name) {
  const value = newValue();
  await Secret.create(name, value, { ...cluster.options, metadata: { sealed: 'not at all' } });
  return value;
}

/** What the server got. */
async function seenFrom(sandbox, command = 'curl -fsS https://api.test/', options = {}) {
  sites.requests.length = 0;
  await sh(sandbox, command, options);
  assert.equal(sites.requests.length, 1, command);
  return sites.requests[0].headers;
}

/** 000 if there was no answer. */
const statusOf = (sandbox, args) => sh(sandbox, `curl -s -o /dev/null -w '%{http_code}' ${args}; true`);

test("a secret reaches the server through a guest's curl, in forks and after a move, and a new value needs no restart", async () => {
  const value = await addSecret('token');
  const rules = {
    ...bearer('token'),
    '*.wild.test': setting({ 'X-Rule': 'wide' }),
    '*.c.wild.test': setting({ 'X-Rule': 'narrow é' }),
  };
  const sandbox = await cluster.create({ network: { rules } });
  assert.equal(
    (await seenFrom(sandbox, 'curl -fsS -H "authorization: mine" https://api.test/')).authorization,
    `Bearer ${value}`,
  );
  assert.equal((await seenFrom(sandbox, 'sudo curl -fsS https://a.wild.test/'))['x-rule'], 'wide');
  assert.equal(
    Buffer.from((await seenFrom(sandbox, 'curl -fsS https://b.c.wild.test/'))['x-rule'], 'latin1').toString(),
    'narrow é',
  );
  for (const url of ['https://neighbour.test/', 'http://api.test/']) {
    assert.equal((await seenFrom(sandbox, `curl -fsS ${url}`)).authorization, undefined);
  }
  assert.deepEqual((await sandbox.getInfo()).network.rules, rules);

  const [child] = await cluster.fork(sandbox);
  await sandbox.kill();
  const { hostId } = await cluster.record(child);
  await cluster.call('POST', `/coppice/v1/hosts/${hostId}/drain`);
  await until(
    'it has moved',
    async () => (await cluster.call('GET', `/coppice/v1/hosts/${hostId}/drain`)).state === 'done',
    180_000,
  );
  await cluster.call('DELETE', `/coppice/v1/hosts/${hostId}/drain`);
  assert.notEqual((await cluster.record(child)).hostId, hostId);
  await Secret.update('token', 'second', cluster.options);
  assert.equal((await seenFrom(child)).authorization, 'Bearer second');
  await Secret.destroy('token', cluster.options);
  assert.match(await sh(child, 'curl -s https://api.test/'), /502.*the secret token, which does not exist/);
});

test('a guest cannot lead a secret elsewhere, and no team can name the secret of another', async () => {
  await addSecret('guarded');
  const rules = { ...bearer('guarded'), '*.wild.test': setting({ Authorization: Secret.fill('guarded') }) };
  const sandbox = await cluster.create({ network: { rules } });
  sites.requests.length = 0;
  assert.equal(await statusOf(sandbox, '-H "Host: neighbour.test" https://api.test/'), '403');
  assert.equal(await statusOf(sandbox, '--request-target https://neighbour.test/ https://api.test/'), '403');
  assert.equal(await statusOf(sandbox, '-X TRACE https://api.test/'), '403');
  assert.match(await sh(sandbox, 'curl -s https://forged.wild.test/'), /502.*does not match certificate/);
  const other = await (await cluster.addTeam('other')).create({ network: { rules } });
  assert.equal(await statusOf(other, 'https://api.test/'), '502');
  await other.kill();
  assert.deepEqual(sites.requests, []);

  const { placeholder } = await cluster.call('POST', '/secrets', {
    name: 'random',
    value: 'hidden',
    randomizedPlaceholder: true,
  });
  await sandbox.updateNetwork({
    rules: {
      'api.test': setting({ 'X-Key': `key ${placeholder}` }),
      'a.wild.test': setting({ 'X-Key': Secret.fill('random') }),
    },
  });
  assert.equal(
    (await seenFrom(sandbox, `curl -fsS -H 'X-Key: key ${placeholder}' https://api.test/`))['x-key'],
    'key hidden',
  );
  assert.equal((await seenFrom(sandbox, "curl -fsS -H 'X-Key: guess' https://api.test/"))['x-key'], undefined);
  assert.equal(await statusOf(sandbox, 'https://a.wild.test/'), '502');
  assert.ok(!JSON.stringify(await sandbox.getInfo()).includes(placeholder));
});

test('a domain opens that name, and not its neighbours at the same address', async () => {
  const sandbox = await cluster.create({ network: only('api.test') });
  for (const [scheme, port] of [
    ['https', 443],
    ['http', 80],
  ]) {
    assert.equal(await statusOf(sandbox, `${scheme}://api.test/`), '200');
    const refused = scheme === 'http' ? '403' : '000';
    assert.equal(
      await statusOf(sandbox, `--resolve neighbour.test:${port}:${sitesAddress} ${scheme}://neighbour.test/`),
      refused,
    );
    assert.equal(await statusOf(sandbox, `-k ${scheme}://${sitesAddress}/`), refused);
  }
  assert.equal(await sh(sandbox, 'curl -fsS https://api.test/large | wc -c'), String(8 << 20));
  assert.match(await sh(sandbox, 'curl -sv https://api.test/ 2>&1'), /issuer: CN=Sites/);
  await sandbox.updateNetwork(only('*.wild.test'));
  assert.equal(await statusOf(sandbox, 'http://a.wild.test/'), '200');
  assert.equal(await statusOf(sandbox, '-H "Host: neighbour.test:a.wild.test" http://a.wild.test/'), '403');
  await sandbox.updateNetwork(only('api.test', sitesAddress));
  assert.equal(await statusOf(sandbox, `--resolve neighbour.test:443:${sitesAddress} https://neighbour.test/`), '200');
});

test("the self-test's network rules pass on a site that is given by name, as its default is", async () => {
  const report = await runSelfTest(cluster.variables, { url: 'http://api.test' }, '--rounds', '1');
  requireAllPassed(report);
  assert.equal(findingsOf(report, 'passed').filter((line) => line.includes('api.test is open, denied')).length, 2);
});

test(
  'rules that come later hold too, for Python, uploads and upgraded connections, and their end cuts those',
  needsLocal,
  async () => {
    const value = await addSecret('later');
    const sandbox = await cluster.create();
    await sandbox.updateNetwork({ ...only('api.test'), rules: bearer('later') });
    await seenFrom(sandbox, 'head -c 3000000 /dev/zero | curl -fsS -T - https://api.test/upload');
    assert.equal(sites.requests[0].length, 3_000_000);
    assert.equal(
      await sh(sandbox, 'curl -fsS https://api.test/large https://api.test/ | wc -c'),
      String((8 << 20) + 2),
    );
    await sandbox.files.write(
      'upgrade.py',
      `import socket, ssl
context = ssl.create_default_context()
context.verify_flags |= ssl.VERIFY_X509_STRICT
link = context.wrap_socket(socket.create_connection(("api.test", 443)), server_hostname="api.test")
link.send(b"GET /echo HTTP/1.1\\r\\nHost: api.test\\r\\nConnection: upgrade\\r\\nUpgrade: echo\\r\\n\\r\\n")
assert b" 101 " in link.recv(999)
link.send(b"ping")
print(link.recv(4).decode(), flush=True)
try:
    while True:
        link.send(b"x")
        assert link.recv(1)
except (OSError, AssertionError):
    print("cut")`,
    );
    let printed = '';
    const talking = await sandbox.commands.run('python3 upgrade.py', {
      background: true,
      timeoutMs: 0,
      onStdout: (text) => (printed += text),
    });
    await until('it echoes', () => printed.includes('ping') || talking.exitCode !== undefined);
    assert.equal(sites.requests.at(-1).headers.authorization, `Bearer ${value}`);
    await sandbox.updateNetwork(only('neighbour.test'));
    assert.equal((await talking.wait()).stdout, 'ping\ncut\n');
  },
);

test("a task's header rules hold for its set-up, its agent and its verifier", needsLocal, async () => {
  const value = await addSecret('of-task');
  const get = (path) => `curl -fsS https://api.test/${path}`;
  const { taskId } = await cluster.call('POST', '/coppice/v1/tasks', {
    name: 't',
    instruction: '',
    environment: { template: 'base', setup: get('setup') },
    verifier: { command: get('verifier'), scoresExitCode: true },
    headerRules: bearer('of-task'),
  });
  sites.requests.length = 0;
  const episode = await rlClient(cluster).reset(taskId);
  await episode.step(get('agent'));
  assert.equal((await episode.grade()).reward, 1);
  await episode.close();
  assert.deepEqual(
    sites.requests.map(({ url, headers }) => [url, headers.authorization]),
    ['/setup', '/agent', '/verifier'].map((url) => [url, `Bearer ${value}`]),
  );
});

/** The files that hold any of them. */
async function filesWith(texts, ...paths) {
  const args = ['-rlzF', '--devices=skip', ...texts.flatMap((text) => ['-e', text]), ...paths];
  const { stdout } = await promisify(execFile)('grep', args).catch((error) =>
    error.stdout || error.code === 1 ? error : Promise.reject(error),
  );
  return stdout.split('\n').filter(Boolean);
}

test(
  "no search of the guest's memory and disk, the store, the histories or the logs finds the secret",
  needsLocal,
  async () => {
    const value = await addSecret('sought');
    const literal = newValue();
    const decoy = newValue();
    const rules = { 'api.test': setting({ Authorization: Secret.fill('sought'), 'X-Literal': literal }) };
    const sandbox = await cluster.create({ network: { rules }, metadata: { decoy } });
    const seen = await seenFrom(sandbox, `curl -fsSv -H 'X-Decoy: ${decoy}' https://api.test/ > trace 2>&1; sync`);
    assert.deepEqual([seen.authorization, seen['x-literal'], seen['x-decoy']], [value, literal, decoy]);
    await sandbox.pause();
    const { hostId, checkpoint } = await cluster.record(sandbox, 'durable');
    // In each alignment of Base64 too.
    const inBase64 = (text) =>
      [0, 1, 2].map((skipped) => Buffer.from(text.slice(skipped)).toString('base64').slice(0, 32));
    const sought = [value, literal].flatMap((text) => [text, ...inBase64(text)]);

    // The store holds these two compressed.
    const storage = await StorageClient.connect(hostPaths(cluster.dataDir, hostId).socket, 0);
    const vmId = randomId();
    const { memoryFile, diskFile } = await storage.call('attach', vmId, checkpoint.snapshotId);
    assert.deepEqual(await filesWith([decoy], memoryFile, diskFile), [memoryFile, diskFile]);
    assert.deepEqual(await filesWith(sought, memoryFile, diskFile), []);
    await storage.call('detach', vmId);
    storage.close();

    await sandbox.kill();
    const histories = await cluster.withTemporal(async (temporal) => {
      const all = [];
      for await (const { workflowId, runId } of temporal.workflow.list()) {
        all.push(await temporal.workflow.getHandle(workflowId, runId).fetchHistory());
      }
      return JSON.stringify(all);
    });
    assert.ok(inBase64(decoy).some((text) => histories.includes(text)));
    assert.ok(!sought.some((text) => histories.includes(text)));
    const holders = await filesWith([decoy], cluster.dataDir);
    assert.ok(
      ['/store/', '/temporal.sqlite'].every((place) => holders.some((file) => file.includes(place))),
      String(holders),
    );
    assert.deepEqual(await filesWith(sought, cluster.dataDir), []);
  },
);

test(
  'after the secret of the cluster is rotated twice, all that was sealed with the first still opens',
  needsLocal,
  async () => {
    const value = await addSecret('lasting');
    await build(
      cluster,
      Template().fromTemplate('base').setEnvs({ BUILT: 'in' }).setStartCmd('echo $BUILT > /tmp/built', 'true'),
      'lasting',
    );
    const { sandboxId } = await cluster.create(
      { envs: { KEPT: 'yes' }, network: { rules: bearer('lasting') } },
      'lasting',
    );
    const volume = await cluster.createVolume('lasting');
    const restart = async (settings) => {
      await cluster.supervisor.kill('SIGINT');
      delete cluster.settings.COPPICE_OLD_SECRET;
      Object.assign(cluster.settings, settings);
      await cluster.up();
    };
    let old =
      cluster.settings.COPPICE_SECRET ?? JSON.parse(readFileSync(join(cluster.dataDir, 'secrets.json'), 'utf8')).secret;
    for (const next of [newValue(), newValue()]) {
      await restart({ COPPICE_SECRET: next, COPPICE_OLD_SECRET: old });
      if (old.length !== next.length) await volume.writeFile('/with-old-token', 'x');
      const { status, stdout, stderr } = await runToEnd([...coppiceCommand, 'keys', 'reseal'], cluster.variables);
      assert.equal(status, 0, stderr);
      assert.match(stdout, /Resealed [1-9]\d* record/);
      assert.match((await runToEnd([...coppiceCommand, 'keys', 'reseal'], cluster.variables)).stdout, /Resealed 0 /);
      old = next;
    }
    await restart({});
    await assert.rejects(volume.readFile('/with-old-token'), /token/);
    const sandbox = await cluster.connect(sandboxId);
    assert.equal(await sh(sandbox, 'echo $KEPT'), 'yes');
    assert.equal((await seenFrom(sandbox)).authorization, `Bearer ${value}`);
    assert.equal(await sh(await cluster.create({}, 'lasting'), 'cat /tmp/built'), 'in');
  },
);
