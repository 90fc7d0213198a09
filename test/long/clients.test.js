/** E2B's other clients, with nothing changed but the variables that `coppice env` prints. */
import assert from 'node:assert/strict';
import { execFileSync } from 'node:child_process';
import { once } from 'node:events';
import { writeFileSync } from 'node:fs';
import { request } from 'node:https';
import { join } from 'node:path';
import { after, before, test } from 'node:test';
import { hourMs, sh } from '../support/client.js';
import { freePorts, Local } from '../support/local.js';
import { Child, repository, runToEnd, scratchFolder } from '../support/processes.js';
import { findPython, pythonSdks, withoutPython } from '../support/tools.js';
import { until } from '../support/wait.js';

let local;
let domain;
const dataDir = scratchFolder();
const [certFile, keyFile] = ['cert.pem', 'key.pem'].map((name) => join(dataDir, name));

before(async () => {
  const subject = ['-subj', '/CN=sandbox.invalid', '-addext', 'subjectAltName=DNS:*.sandbox.invalid'];
  execFileSync(
    'openssl',
    ['req', '-x509', '-newkey', 'rsa:2048', '-nodes', '-keyout', keyFile, '-out', certFile, ...subject],
    { stdio: 'pipe' },
  );
  const tlsPort = String(await freePorts());
  domain = `sandbox.invalid:${tlsPort}`;
  local = await Local.start(
    {
      COPPICE_DOMAIN: domain,
      COPPICE_TLS_PORT: tlsPort,
      COPPICE_TLS_CERT_FILE: certFile,
      COPPICE_TLS_KEY_FILE: keyFile,
    },
    dataDir,
  );
});
after(() => local?.destroy());

test('the Python SDK, sync and async', { skip: !findPython() && withoutPython }, async (t) => {
  const { status, stdout, stderr } = await runToEnd(
    [findPython(), join(repository, 'test/long/python_client.py')],
    local.variables,
  );
  assert.equal(status, 0, stderr);
  t.diagnostic(stdout.trim());
});

for (const version of pythonSdks) {
  const options = { skip: !findPython(version) && withoutPython };
  test(`Python's SDK ${version} says that a sandbox was killed under its streams`, options, async () => {
    const script = join(repository, 'test/long/python_killed.py');
    const { status, stderr } = await runToEnd([findPython(version), script], local.variables);
    assert.equal(status, 0, stderr);
  });
}

for (const name of ['e2b', 'e2b-2.45']) {
  test(`JavaScript's ${name} says that a sandbox was killed under its streams`, async () => {
    const sandbox = await (await import(name)).Sandbox.create({ ...local.options, timeoutMs: hourMs });
    const command = await sandbox.commands.run('sleep 1000', { background: true, timeoutMs: 0 });
    const terminal = await sandbox.pty.create({ cols: 80, rows: 24, onData() {}, timeoutMs: 0 });
    const endings = [command, terminal].map((handle) => handle.wait().catch((error) => error));
    let onExit;
    endings.push(new Promise((resolve) => (onExit = resolve)));
    await sandbox.files.watchDir('.', () => {}, { onExit, timeoutMs: 0 });
    await sandbox.kill();
    for (const { message } of await Promise.all(endings)) assert.match(message, /The sandbox was killed/);
  });
}

test('over TLS too, the stream of a killed sandbox ends in a TCP reset', async () => {
  const { sandboxID, envdAccessToken } = await local.call('POST', '/v2/sandboxes', { templateID: 'base' });
  const message = Buffer.from(JSON.stringify({ process: { cmd: 'sleep', args: ['1000'] } }));
  const outgoing = request(`https://127.0.0.1:${domain.split(':')[1]}/process.Process/Start`, {
    method: 'POST',
    rejectUnauthorized: false,
    headers: {
      'e2b-sandbox-id': sandboxID,
      'x-access-token': envdAccessToken,
      'content-type': 'application/connect+json',
    },
  });
  let failure;
  outgoing
    .on('error', (error) => (failure = error))
    .end(Buffer.concat([Buffer.of(0, 0, 0, 0, message.length), message]));
  const [answer] = await once(outgoing, 'response');
  await once(
    answer.on('error', () => {}),
    'data',
  );
  await local.call('DELETE', `/sandboxes/${sandboxID}`);
  await until('the stream is cut', () => answer.destroyed);
  assert.deepEqual([failure?.syscall, failure?.code], ['read', 'ECONNRESET']);
});

test('a recursive watcher reports a write in a folder that was made just before', async () => {
  const sandbox = await local.create();
  const events = [];
  const watch = await sandbox.files.watchDir('.', ({ type, name }) => events.push(`${type} ${name}`), {
    recursive: true,
  });
  await sh(sandbox, `python3 -c "import os; os.makedirs('a/b/c/d'); open('a/b/c/d/file', 'w').write('x')"; touch last`);
  await until('the last change is reported', () => events.includes('create last'));
  assert.ok(events.includes('write a/b/c/d/file'), events.join());
  await watch.stop();
  await sandbox.kill();
});

test("E2B's CLI creates, lists, runs, reads logs and metrics, pauses, resumes and kills", async () => {
  const variables = { ...local.variables, HOME: dataDir, NO_UPDATE_NOTIFIER: '1', NO_COLOR: '1' };
  const start = (args, options) =>
    new Child(
      [process.execPath, join(repository, 'node_modules/@e2b/cli/dist/index.js'), 'sandbox', ...args],
      variables,
      options,
    );
  const e2b = async (...args) => {
    const { status, stdout, stderr } = await start(args).closed;
    assert.equal(status, 0, `${args}: ${stdout}${stderr}`);
    return stdout;
  };
  const [id] = /\b[0-9a-f]{18}\b/.exec(await e2b('create', 'base', '--detach'));
  assert.match(await e2b('list'), new RegExp(id));
  const piped = start(['exec', id, 'tr a-z A-Z; exit 5'], { stdio: 'pipe' });
  piped.process.stdin.end('piped');
  const { status, stdout } = await piped.closed;
  assert.deepEqual([status, stdout], [5, 'PIPED']);
  assert.match(await e2b('logs', id), /Process \d+ ended: exit status 5/);
  assert.match(await e2b('metrics', id), /Memory/);
  for (const [action, state] of [
    ['pause', 'paused'],
    ['resume', 'running'],
    ['kill', 'killed'],
  ]) {
    await e2b(action, id);
    assert.equal((await local.record({ sandboxId: id })).state, state);
  }
});

test('a client that sets only E2B_DOMAIN works, over TLS, guest ports included', async () => {
  // Stands in for a wildcard DNS record.
  const wildcard = join(dataDir, 'wildcard.cjs');
  writeFileSync(
    wildcard,
    "const dns = require('dns'), { lookup } = dns; dns.lookup = (_, ...rest) => lookup('127.0.0.1', ...rest);",
  );
  const script = `
    import { Sandbox } from 'e2b';
    const sandbox = await Sandbox.create();
    await sandbox.files.write('page', 'served');
    await new Promise((onStdout) => sandbox.commands.run('python3 -um http.server 8000', { background: true, onStdout }));
    for (const url of ['https://' + sandbox.getHost(8000) + '/page', await sandbox.downloadUrl('page')]) {
      console.log(new URL(url).protocol, await (await fetch(url)).text());
    }
    await sandbox.kill();
    process.exit();`;
  const variables = { E2B_DOMAIN: domain, E2B_API_KEY: local.options.apiKey, NODE_EXTRA_CA_CERTS: certFile };
  const { stdout, stderr } = await runToEnd(
    [process.execPath, '--require', wildcard, '--input-type=module', '--eval', script],
    variables,
    { cwd: repository },
  );
  assert.equal(stdout, 'https: served\nhttps: served\n', stderr);
});
