/** The deployment files' commands and variables, as plain processes on two hosts. test/machines runs the files themselves. */
import assert from 'node:assert/strict';
import { execFileSync } from 'node:child_process';
import { mkdirSync, readdirSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { before, test } from 'node:test';
import { parse, parseAllDocuments } from 'yaml';
import { readConfig } from '../../dist/domain/process/config.js';
import { findTemporal } from '../../dist/infra/setup/programs.js';
import { addToCounter, Client, startCounter } from '../support/client.js';
import { requireIsolation } from '../support/isolate.js';
import { findKubectl } from '../support/long-tools.js';
import { Child, coppiceCommand, killEverythingIn, repository, runToEnd, scratchFolder } from '../support/processes.js';
import { connectToNewTemporal } from '../support/temporal.js';
import { findSeaweed, withoutSeaweed } from '../support/tools.js';
import { until } from '../support/wait.js';

const skip = !findSeaweed() && withoutSeaweed;
const infra = (...names) => join(repository, 'infra', ...names);
const config = readConfig(process.env);
const secrets = {
  COPPICE_SECRET: 's'.repeat(32),
  COPPICE_API_KEY: `e2b_${'1'.repeat(40)}`,
  S3_PASSWORD: 'for-s3',
  POSTGRES_PASSWORD: 'unused',
};
const names = ['temporal', 's3', 'api', 'worker', 'host-1', 'host-2'];
const addressOf = (name) => `10.88.0.${10 + names.indexOf(name)}`;

async function check(command, variables) {
  const { status, stdout, stderr } = await runToEnd(command, variables);
  assert.deepEqual([status, stderr], [0, '']);
  return stdout;
}

const composeServices = async () =>
  parse(await check(['docker-compose', '--file', infra('compose/compose.yaml'), 'config'], secrets)).services;

/** A unit's command and variables, less what the file beside it would add. */
function unitOf(name, hostName) {
  const text = readFileSync(infra(`systemd/coppice-${name}.service`), 'utf8')
    .replaceAll('\\\n', '')
    .replaceAll('%H', hostName);
  const pairs = [...text.matchAll(/^Environment=(.*)$/gm)].flatMap(([, line]) =>
    line.split(' ').map((pair) => pair.split('=')),
  );
  return { command: ['sh', '-c', `exec ${/^ExecStart=(.*)$/m.exec(text)[1]}`], variables: Object.fromEntries(pairs) };
}

before(() => {
  requireIsolation();
  const folder = scratchFolder();
  writeFileSync(
    join(folder, 'hosts'),
    `127.0.0.1 localhost\n${names.map((name) => `${addressOf(name)} ${name}\n`).join('')}`,
  );
  execFileSync('mount', ['--bind', join(folder, 'hosts'), '/etc/hosts']);
  rmSync(folder, { recursive: true });
  execFileSync('ip', ['-batch', '-'], {
    input: 'link add hub type bridge\naddress add 10.88.0.1/24 dev hub\nlink set hub up\n',
  });
});

/** Each service gets a network namespace under its name, and its own folders where the files name them. */
async function deploy(t, services) {
  const folder = scratchFolder();
  mkdirSync(join(folder, 'bin'));
  writeFileSync(join(folder, 'bin/coppice'), `#!/bin/sh\nexec ${coppiceCommand.join(' ')} "$@"\n`, { mode: 0o755 });
  const PATH = [join(folder, 'bin'), dirname(findTemporal(config)), dirname(findSeaweed()), process.env.PATH].join(':');
  const running = {};
  const start = async (name) => {
    const own = (text) =>
      String(text)
        .replace(/\/(var\/lib\/coppice[\w-]*|data$)/, join(folder, name))
        .replace('/var/cache/coppice', config.cacheDir);
    const { command, variables = {} } = services[name];
    mkdirSync(join(folder, name), { recursive: true });
    const given = Object.entries({ COPPICE_DATA_DIR: '/var/lib/coppice', ...variables }).map(([key, value]) => [
      key,
      key === 'COPPICE_STORE' ? value : own(value),
    ]);
    const plugIn = `until ip link set eth0 up 2> /dev/null; do sleep 0.1; done; ip link set lo up; ip address add ${addressOf(name)}/24 dev eth0; exec "$@"`;
    const child = new Child(['unshare', '--net', 'sh', '-c', `echo apart; ${plugIn}`, 'sh', ...command.map(own)], {
      PATH,
      AWS_EC2_METADATA_DISABLED: 'true',
      ...Object.fromEntries(given),
    });
    running[name] = await child.awaitOutput(/apart/);
    const input = `link add v${child.process.pid} type veth peer name eth0 address 02:00:00:88:00:0${names.indexOf(name)} netns ${child.process.pid}\nlink set v${child.process.pid} master hub up\n`;
    execFileSync('ip', ['-batch', '-'], { input });
  };
  t.after(async () => {
    for (const [name, child] of Object.entries(running)) {
      await child.kill().then(() => killEverythingIn(join(folder, name)));
    }
    rmSync(folder, { recursive: true });
  });
  // As each deployment does, whatever exits before its servers are up is started again.
  const awaitReady = async (name) => {
    if (running[name].hasExited) await start(name);
    const port = services[name].variables.COPPICE_MONITOR_PORT;
    return (
      (await fetch(`http://${name}:${port}/readyz`)).ok &&
      (!name.startsWith('host') || /is ready/.test(running[name].stdout))
    );
  };
  for (const name of names) await start(name);
  for (const name of names.slice(2)) {
    await until(`${name} is ready`, () => awaitReady(name), 300_000).catch(() =>
      assert.fail(`${name} is not ready: ${running[name].stderr}`),
    );
  }
  return { client: new Client('http://api:8400', secrets.COPPICE_API_KEY), running, start };
}

/** Stops the host of a fork as its deployment would, and starts it again. */
async function exercise({ client, running, start }, stateWhileAway) {
  const source = await client.create();
  const pid = await startCounter(source);
  await addToCounter(source, pid, 5);
  const [child] = await client.fork(source);
  await source.kill();
  const { hostId } = await client.record(child);
  assert.equal((await running[hostId].kill('SIGTERM')).status, 0);
  const { state, recoveryCount } = await client.record(child);
  assert.deepEqual([state, recoveryCount], [stateWhileAway, 0]);
  assert.equal(await addToCounter(await client.connect(child.sandboxId), pid, 1), 6);
  await start(hostId);
  await until(
    'the host is back',
    async () =>
      /is ready/.test(running[hostId].stdout) &&
      (await client.call('GET', '/coppice/v1/hosts')).every((host) => host.state === 'ready'),
    180_000,
  );
}

/** The unit's Temporal, with the same settings, stands in for the one on PostgreSQL. */
async function servers() {
  const { s3 } = await composeServices();
  return { temporal: unitOf('temporal'), s3: { command: ['weed', ...s3.command], variables: s3.environment } };
}

test("the namespace's job makes it once, and may be repeated", async (t) => {
  const connection = await connectToNewTemporal(t);
  const folder = scratchFolder();
  t.after(() => rmSync(folder, { recursive: true }));
  // The development server has `default` from its start, so the job is given another to make.
  const job = readFileSync(infra('kubernetes/temporal-setup.sh'), 'utf8');
  writeFileSync(join(folder, 'job.sh'), job.replaceAll('--namespace default', '--namespace made'));
  const variables = {
    ...(await composeServices())['temporal-namespace'].environment,
    TEMPORAL_ADDRESS: connection.options.address,
    PATH: `${dirname(findTemporal(config))}:${process.env.PATH}`,
  };
  for (const run of ['first', 'second']) {
    const { status, stderr } = await runToEnd(['sh', join(folder, 'job.sh'), 'namespace'], variables);
    assert.equal(status, 0, `${run}: ${stderr}`);
  }
  const { config: made } = await connection.workflowService.describeNamespace({ namespace: 'made' });
  assert.equal(Number(made.workflowExecutionRetentionTtl.seconds), 72 * 3600);
});

test('Compose', { skip }, async (t) => {
  const services = await composeServices();
  const roles = names
    .slice(2)
    .map((name) => [name, { command: ['coppice', ...services[name].command], variables: services[name].environment }]);
  await exercise(await deploy(t, { ...(await servers()), ...Object.fromEntries(roles) }), 'paused');
});

const { COPPICE_SECRET, COPPICE_API_KEY } = secrets;
const credentials = {
  // These two deployments are given a bucket, and the test's server starts with none.
  COPPICE_S3_CREATE_BUCKET: 'true',
  COPPICE_SECRET,
  COPPICE_API_KEY,
  AWS_ACCESS_KEY_ID: 'coppice',
  AWS_SECRET_ACCESS_KEY: secrets.S3_PASSWORD,
};

test('Kubernetes', { skip: skip || (!findKubectl() && 'SKIPPED: there is no kubectl.') }, async (t) => {
  const objects = parseAllDocuments(await check([findKubectl(), 'kustomize', infra('kubernetes')])).map((document) =>
    document.toJS(),
  );
  const named = (name, kinds) => objects.find(({ kind, metadata }) => metadata.name === name && kinds.test(kind));
  const podOf = (name) => {
    const [{ args, envFrom, env = [] }] = named(name.replace(/-\d/, ''), /Deployment|DaemonSet/).spec.template.spec
      .containers;
    const fields = { 'status.podIP': addressOf(name), 'spec.nodeName': name };
    const variables = { ...named(envFrom[0].configMapRef.name, /ConfigMap/).data, ...credentials };
    for (const { name: key, value, valueFrom } of env) {
      variables[key] = valueFrom
        ? fields[valueFrom.fieldRef.fieldPath]
        : value.replace(/\$\((\w+)\)/g, (_, other) => variables[other]);
    }
    // The pods insist on KVM, which this machine may lack.
    return [name, { command: ['coppice', ...args], variables: { ...variables, COPPICE_VMM: config.vmm } }];
  };
  await exercise(
    await deploy(t, { ...(await servers()), ...Object.fromEntries(names.slice(2).map(podOf)) }),
    'running',
  );
});

test('systemd', { skip }, async (t) => {
  await check(['systemd-analyze', 'verify', ...readdirSync(infra('systemd')).map((name) => infra('systemd', name))]);
  const file = {
    ...credentials,
    COPPICE_TEMPORAL_ADDRESS: 'temporal:7233',
    COPPICE_STORE: 's3://coppice/data',
    COPPICE_S3_ENDPOINT: 'http://s3:8333',
  };
  const roles = names.slice(2).map((name) => {
    const { command, variables } = unitOf(name.replace(/-\d/, ''), name);
    return [name, { command, variables: { ...variables, ...file, COPPICE_HOST_ID: name } }];
  });
  await exercise(await deploy(t, { ...(await servers()), ...Object.fromEntries(roles) }), 'running');
});
