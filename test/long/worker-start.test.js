import assert from 'node:assert/strict';
import { execFileSync } from 'node:child_process';
import { once } from 'node:events';
import { readFileSync, rmSync, writeFileSync } from 'node:fs';
import { createSecureServer, createServer } from 'node:http2';
import { join } from 'node:path';
import { test } from 'node:test';
import { pathToFileURL } from 'node:url';
import { freePorts } from '../support/local.js';
import { Child, repository, scratchFolder } from '../support/processes.js';
import { connectToNewTemporal } from '../support/temporal.js';
import { until } from '../support/wait.js';

const dist = (path) => `(await import('${pathToFileURL(repository)}dist/${path}.js'))`;

/** `clockRate` hurries the clock by which the worker measures how long it has waited. */
function startWorker(t, variables, { options = {}, clockRate = 1 } = {}) {
  const script = `const now = performance.now.bind(performance);
    performance.now = () => now() * ${clockRate};
    const config = ${dist('domain/process/config')}.readConfig(process.env);
    const log = ${dist('domain/process/log')}.createLogger('test', 'info');
    const options = { taskQueue: 'queue', activities: { async nothing() {} }, ...${JSON.stringify(options)} };
    await ${dist('workers/temporal-worker')}.createWorkers(config, log, [options]);
    console.log('started');
    process.exit(0);`;
  const child = new Child([process.execPath, '--input-type=module', '-e', script], variables);
  t.after(() => child.kill());
  return child;
}

async function assertExits(child, message) {
  await until('the worker exits', () => child.hasExited, 30_000);
  const { status, stderr } = await child.closed;
  assert.equal(status, 1);
  assert.match(stderr, message);
}

test('a worker exits with the cause when waiting cannot help', async (t) => {
  const connection = await connectToNewTemporal(t);
  const temporal = { COPPICE_TEMPORAL_ADDRESS: connection.options.address };
  const folder = scratchFolder();
  t.after(() => rmSync(folder, { recursive: true }));

  await t.test("its workflows were bundled by another release of Temporal's SDK", async (t) => {
    const codePath = join(folder, 'bundle.js');
    const bundle = readFileSync(join(repository, 'dist/workflow-bundle.js'), 'utf8');
    writeFileSync(codePath, bundle.replace(/"sdkVersion":"[^"]*"/, '"sdkVersion":"1.0.0"'));
    const worker = startWorker(t, temporal, { options: { workflowBundle: { codePath } } });
    await assertExits(worker, /The worker cannot start: .*SDK version '1.0.0'/);
  });

  await t.test('a certificate is missing', (t) =>
    assertExits(startWorker(t, { ...temporal, COPPICE_TEMPORAL_CA_FILE: join(folder, 'ca.pem') }), /ENOENT.*ca.pem/),
  );

  await t.test('its namespace never appears', (t) =>
    assertExits(
      startWorker(t, { ...temporal, COPPICE_TEMPORAL_NAMESPACE: 'mistyped' }, { clockRate: 1000 }),
      /has no namespace 'mistyped'/,
    ),
  );

  for (const [what, status] of Object.entries({ 'permission is denied': 7, 'its key is not taken': 16 })) {
    await t.test(what, async (t) => {
      const server = createServer().on('stream', (stream) => {
        const answer = { 'content-type': 'application/grpc', 'grpc-status': status, 'grpc-message': 'Not you' };
        stream.on('error', () => undefined).respond(answer, { endStream: true });
      });
      await once(server.listen(0, '127.0.0.1'), 'listening');
      t.after(() => void server.close());
      const worker = startWorker(t, { COPPICE_TEMPORAL_ADDRESS: `127.0.0.1:${server.address().port}` });
      await assertExits(worker, /refuse each other: .*Not you/);
    });
  }

  await t.test("it does not trust the server's certificate", async (t) => {
    const key = join(folder, 'key.pem');
    const cert = join(folder, 'cert.pem');
    const request = ['req', '-x509', '-newkey', 'rsa:2048', '-nodes', '-subj', '/CN=stranger'];
    execFileSync('openssl', [...request, '-keyout', key, '-out', cert], { stdio: 'ignore' });
    const server = createSecureServer({ key: readFileSync(key), cert: readFileSync(cert) });
    await once(server.listen(0, '127.0.0.1'), 'listening');
    t.after(() => void server.close());
    const variables = { COPPICE_TEMPORAL_ADDRESS: `127.0.0.1:${server.address().port}`, COPPICE_TEMPORAL_TLS: 'true' };
    await assertExits(startWorker(t, variables), /refuse each other: .*InvalidCertificate/);
  });

  await t.test('but waits for a namespace that is being made', async (t) => {
    const worker = startWorker(t, { ...temporal, COPPICE_TEMPORAL_NAMESPACE: 'late' });
    await worker.awaitOutput(/waiting for Temporal/);
    const workflowExecutionRetentionPeriod = { seconds: 86400 };
    await connection.workflowService.registerNamespace({ namespace: 'late', workflowExecutionRetentionPeriod });
    await worker.awaitOutput(/started/);
  });
});

test('a worker waits for a Temporal that is down, with longer and longer pauses', async (t) => {
  const worker = startWorker(t, { COPPICE_TEMPORAL_ADDRESS: `127.0.0.1:${await freePorts()}` });
  await worker.awaitOutput(/"pauseMs":250,[^]*"pauseMs":500,"msg":"waiting for Temporal"/, 30_000);
  assert.equal(worker.hasExited, false);
});
