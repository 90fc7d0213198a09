/** Commands, files and ports, through the latest E2B SDK and through raw HTTP. */
import assert from 'node:assert/strict';
import { createHash, randomBytes } from 'node:crypto';
import { once } from 'node:events';
import { readFileSync } from 'node:fs';
import { request as send } from 'node:http';
import { connect } from 'node:net';
import { Readable } from 'node:stream';
import { text } from 'node:stream/consumers';
import { after, before, test } from 'node:test';
import { addToCounter, sh, startCounter } from '../support/client.js';
import { Local } from '../support/local.js';
import { sleep, until } from '../support/wait.js';

const guestMb = 192;
let local;
let sandbox;
before(async () => {
  local = await Local.start({ COPPICE_BASE_MEMORY_MB: String(guestMb) });
  sandbox = await local.create({ envs: { SHARED: 'sandbox' } });
});
after(() => local?.destroy());

async function raw(path, headers, body) {
  const outgoing = send(local.url + path, { method: body ? 'POST' : 'GET', headers });
  if (body?.pipe) body.pipe(outgoing);
  else outgoing.end(body);
  const [response] = await once(outgoing, 'response');
  // A reset is told to the request as well as to the response.
  outgoing.on('error', () => {});
  return response;
}

const envd = async ({ sandboxId }) => ({
  'e2b-sandbox-id': sandboxId,
  'x-access-token': (await local.call('GET', `/sandboxes/${sandboxId}`)).envdAccessToken,
});

async function serveEcho(target) {
  const server = `
import socketserver
class Echo(socketserver.StreamRequestHandler):
    def handle(self):
        head = b''.join(iter(self.rfile.readline, b'\\r\\n'))
        if b'websocket' in head:
            self.wfile.write(b'HTTP/1.1 101 OK\\r\\nUpgrade: websocket\\r\\nConnection: Upgrade\\r\\n\\r\\nhello ')
            for line in self.rfile: self.wfile.write(line.upper())
        else:
            self.wfile.write(b'HTTP/1.1 200 OK\\r\\nx-coppice-refused: 1\\r\\n\\r\\n' + head)
server = socketserver.ThreadingTCPServer(('127.0.0.1', 8000), Echo)
print('up', flush=True)
server.serve_forever()`;
  await target.files.write('echo.py', server);
  await new Promise(
    (onStdout) => void target.commands.run('python3 echo.py', { background: true, timeoutMs: 0, onStdout }),
  );
}

test('commands have their user, folder, variables and exit status, and bad ones a clear error', async () => {
  assert.equal(await sh(sandbox, 'echo $(whoami) $PWD $SHARED $(sudo whoami)'), 'user /home/user sandbox root');
  assert.equal(
    await sh(sandbox, 'echo $(id -u) $PWD $SHARED', { user: '0', cwd: '/tmp', envs: { SHARED: '$(own)' } }),
    '0 /tmp $(own)',
  );
  await assert.rejects(sh(sandbox, 'echo out; echo err >&2; exit 3'), {
    exitCode: 3,
    stdout: 'out\n',
    stderr: 'err\n',
  });
  // ~/.bash_logout runs at `exit`, and fails under `set -e` if it tries to clear the console.
  await assert.rejects(sandbox.commands.run('set -e; exit 3'), { exitCode: 3, stderr: '' });
  assert.equal(await sh(sandbox, 'set -euo pipefail; echo fine; exit 0'), 'fine');
  await assert.rejects(sh(sandbox, 'true', { user: 'nobody-here' }), /invalid username: 'nobody-here'/);
  await assert.rejects(sh(sandbox, 'true', { cwd: '/nowhere' }), /cwd '\/nowhere' does not exist/);
  await assert.rejects(sh(sandbox, 'echo \0'), /NUL/);
});

test("a kill ends the command's process group, and spares a job detached with setsid; so does a deadline", async () => {
  const sleepers = () => sh(sandbox, 'pgrep -ax sleep | cut -d" " -f3 | sort | xargs');
  const handle = await sandbox.commands.run('sleep 1001 & setsid sleep 1002 & wait', { background: true });
  await until('both sleep', async () => (await sleepers()) === '1001 1002');
  assert.equal(await handle.kill(), true);
  await assert.rejects(handle.wait(), { exitCode: -1, message: 'signal: killed' });
  await assert.rejects(sandbox.commands.run('sleep 1003 & wait', { timeoutMs: 1500 }), { name: 'TimeoutError' });
  await until('the command has ended', async () => (await sandbox.commands.list()).length === 0);
  await until('only the detached one is left', async () => (await sleepers()) === '1002');
});

test('under load, and across a fork, every stream has all its output and ends with its exit', async () => {
  const runs = Array.from({ length: 12 }, (_, n) =>
    sandbox.commands.run(`seq 40000; exit ${n + 1}`, { timeoutMs: 0 }).catch((error) => error),
  );
  await sleep(300);
  await (await local.fork(sandbox))[0].kill();
  const expected = `${Array.from({ length: 40000 }, (_, index) => index + 1).join('\n')}\n`;
  for (const [n, { exitCode, stdout }] of (await Promise.all(runs)).entries()) {
    assert.deepEqual([exitCode, stdout === expected], [n + 1, true]);
  }
});

test('an idle stream gets keepalives, and one whose sandbox is killed is cut', async () => {
  const doomed = await local.create();
  const message = Buffer.from(JSON.stringify({ process: { cmd: 'sleep', args: ['1000'] } }));
  const framed = Buffer.concat([Buffer.of(0, 0, 0, 0, message.length), message]);
  const headers = {
    ...(await envd(doomed)),
    'content-type': 'application/connect+json',
    'keepalive-ping-interval': '1',
  };
  const stream = await raw('/process.Process/Start', headers, framed);
  let heard = '';
  const ending = once(
    stream.on('data', (data) => (heard += data)),
    'end',
  ).catch((error) => error.code);
  await until('a keepalive comes', () => heard.includes('"keepalive"'));
  await doomed.kill();
  assert.deepEqual([await ending, heard.includes('"end"')], ['ECONNRESET', false]);
});

test('an upload that is given up before its first byte leaves the file alone, and an empty one empties it', async () => {
  await sandbox.files.write('kept', 'whole');
  const headers = { ...(await envd(sandbox)), 'content-type': 'application/octet-stream' };
  const url = `${local.url}/files?path=kept`;
  const abandoned = send(url, { method: 'POST', headers: { ...headers, 'content-length': 3 } }).on('error', () => {});
  abandoned.flushHeaders();
  await sleep(1000);
  abandoned.destroy();
  assert.equal(await sandbox.files.read('kept'), 'whole');
  const empty = await raw('/files?path=kept', { ...headers, 'transfer-encoding': 'chunked' }, Buffer.alloc(0));
  assert.deepEqual([empty.resume().statusCode, await sandbox.files.read('kept')], [200, '']);
});

test('a terminal takes input and a new size', async () => {
  let screen = '';
  const terminal = await sandbox.pty.create({ cols: 80, rows: 24, onData: (data) => (screen += Buffer.from(data)) });
  await sandbox.pty.resize(terminal.pid, { cols: 101, rows: 33 });
  await sandbox.pty.sendInput(terminal.pid, Buffer.from('stty size; exit\n'));
  await terminal.wait();
  assert.match(screen, /33 101/);
});

test("a file larger than the guest's memory goes up and down, with flat memory in the servers", async (t) => {
  const sizeMb = guestMb + 64;
  const rssMb = (name) =>
    Number(/RssAnon:\s+(\d+)/.exec(readFileSync(`/proc/${local.pidOf(name)}/status`, 'utf8'))[1]) / 1024;
  const before = Object.fromEntries(['api', 'host-local-1'].map((name) => [name, rssMb(name)]));
  let growthMb = 0;
  const sampler = setInterval(
    () => (growthMb = Math.max(growthMb, ...Object.keys(before).map((name) => rssMb(name) - before[name]))),
    100,
  );
  const up = createHash('md5');
  const down = createHash('md5');
  const headers = await envd(sandbox);
  function* blocks() {
    for (let count = 0, block; count < sizeMb; count++) {
      up.update((block = randomBytes(1 << 20)));
      yield block;
    }
  }
  try {
    assert.equal(
      (
        await raw(
          '/files?path=large',
          { ...headers, 'content-type': 'application/octet-stream' },
          Readable.from(blocks()),
        )
      ).resume().statusCode,
      200,
    );
    const download = await raw('/files?path=large', headers);
    // A reader that stalls must stall the guest too.
    await sleep(3000);
    for await (const data of download) down.update(data);
  } finally {
    clearInterval(sampler);
  }
  assert.equal(down.digest('hex'), up.digest('hex'));
  t.diagnostic(`a server grew by ${Math.round(growthMb)} MiB`);
  assert.ok(growthMb < sizeMb / 2);
  await sandbox.files.remove('large');
});

test('files: many at once, gzip, metadata, signed URLs, /proc, watching, and bad input', async () => {
  const events = [];
  await sandbox.files.makeDir('w');
  const watch = await sandbox.files.watchDir('w', ({ name, type }) => events.push(`${type} ${name}`), {
    recursive: true,
  });
  await sandbox.files.write([
    { path: 'w/deep/er/ü $(x).txt', data: 'one' },
    { path: 'w/empty', data: '' },
  ]);
  await sandbox.files.write('w/zipped', 'z'.repeat(100_000), { gzip: true, metadata: { Kind: 'test' } });
  assert.deepEqual(
    (await sandbox.files.list('w', { depth: 3 })).map(({ name }) => name),
    ['deep', 'er', 'ü $(x).txt', 'empty', 'zipped'],
  );
  const { size, metadata, owner } = await sandbox.files.getInfo('w/zipped');
  assert.deepEqual(
    [size, metadata, owner, await sandbox.files.read('w/empty')],
    [100_000, { kind: 'test' }, 'user', ''],
  );
  assert.match(await sandbox.files.read('/proc/version'), /^Linux/);
  await until('the new folder is followed', () => events.includes('create deep/er/ü $(x).txt'));
  await watch.stop();

  const signed = await sandbox.downloadUrl('w/deep/er/ü $(x).txt', { useSignatureExpiration: 60 });
  assert.equal(await (await fetch(signed)).text(), 'one');
  assert.equal((await fetch(signed.replace('deep', 'peep'))).status, 401);

  const headers = await envd(sandbox);
  const statuses = await Promise.all([
    raw('/files?path=w', headers),
    raw('/files?path=missing', headers),
    raw('/files?path=w/empty', { ...headers, 'x-access-token': 'wrong' }),
    raw('/files?path=bad', { ...headers, 'content-encoding': 'gzip' }, 'not gzip'),
    raw(
      '/files',
      { ...headers, 'content-type': 'multipart/form-data; boundary=b' },
      '--b\r\ncontent-disposition: form-data; name="file"; filename="cut"\r\n\r\nha',
    ),
    raw('/files?path=/dev/shm/full', headers, Buffer.alloc((guestMb << 19) | (1 << 22))),
  ]);
  assert.deepEqual(
    statuses.map((answer) => answer.resume().statusCode),
    [400, 404, 401, 400, 400, 507],
  );
  await sandbox.files.remove('/dev/shm/full');
});

test('guest ports: HTTP and WebSocket, by header or by name, with a traffic token, and woken by traffic', async () => {
  const network = { allowPublicTraffic: false, maskRequestHost: 'inside:${PORT}' };
  const server = await local.create({ network, lifecycle: { onTimeout: 'pause', autoResume: true } });
  const token = { 'e2b-traffic-access-token': server.trafficAccessToken };
  const byName = { host: server.getHost(8000), ...token };
  assert.match(await text(await raw('/', byName)), /running but port is not open/);
  await serveEcho(server);

  for (const headers of [byName, { 'e2b-sandbox-id': server.sandboxId, 'e2b-sandbox-port': 8000, ...token }]) {
    const echoed = await text(await raw('/a?b=c', headers));
    assert.match(echoed, /^GET \/a\?b=c HTTP.*host: inside:8000/s);
    assert.doesNotMatch(echoed, /token|x-coppice/);
  }
  const socket = connect(local.port, '127.0.0.1');
  let heard = '';
  socket.on('data', (data) => (heard += data)).on('error', () => {});
  socket.write(
    `GET / HTTP/1.1\r\nHost: ${byName.host}\r\ne2b-traffic-access-token: ${server.trafficAccessToken}\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n`,
  );
  await until('it upgrades', () => /^HTTP\/1.1 101.*hello $/s.test(heard));
  const [child] = await local.fork(server);
  socket.write('after a fork\n');
  await until('it echoes', () => heard.endsWith('hello AFTER A FORK\n'));
  assert.equal((await raw('/', { ...token, host: child.getHost(8000) })).resume().statusCode, 403);

  await server.pause();
  await until('the socket is closed', () => socket.destroyed);
  assert.deepEqual(
    [(await raw('/', { host: byName.host })).resume().statusCode, (await server.getInfo()).state],
    [403, 'paused'],
  );
  assert.deepEqual([(await raw('/', byName)).resume().statusCode, (await server.getInfo()).state], [200, 'running']);
  await Promise.all([server.kill(), child.kill()]);
  assert.match(await text(await raw('/', byName)), /The sandbox was not found/);
});

test('a paused sandbox is deleted when its retention ends', async () => {
  const kept = await local.create();
  const path = `/sandboxes/${kept.sandboxId}`;
  await local.call('PUT', `${path}/paused-retention`, { pausedRetentionSeconds: 7200 });
  await kept.pause();
  assert.ok(Math.abs(new Date((await local.call('GET', path)).expiresAt) - Date.now() - 7200_000) < 10_000);
  assert.equal((await local.request('PUT', `${path}/paused-retention`, { pausedRetentionSeconds: 1 })).status, 400);
  // The API's shortest is an hour. The workflow takes any.
  await local.withTemporal((temporal) =>
    temporal.workflow.getHandle(`sandbox-${kept.sandboxId}`).executeUpdate('setRetention', { args: [{ seconds: 1 }] }),
  );
  await until('it is deleted', async () => (await local.record(kept)).reason === 'it was paused for too long');
});

test('a resume without memory boots from the disk, with files that were never synced, and can be forked', async () => {
  const rebooted = await local.create();
  const bootId = () => rebooted.files.read('/proc/sys/kernel/random/boot_id');
  const before = await bootId();
  await rebooted.files.write('unsynced', 'kept');
  await rebooted.pause();
  const { status, body } = await local.request('POST', `/v2/sandboxes/${rebooted.sandboxId}/connect`, {
    memory: false,
  });
  // An emulated boot can outlast the 55 s that a call waits.
  if (status === 504) await local.call('POST', `/v2/sandboxes/${rebooted.sandboxId}/connect`, {});
  else assert.equal(status, 201, body?.message);
  assert.notEqual(await bootId(), before);
  const pid = await startCounter(rebooted);
  await addToCounter(rebooted, pid, 6);
  const [child] = await local.fork(rebooted);
  assert.deepEqual([await child.files.read('unsynced'), await addToCounter(child, pid, 0)], ['kept', 6]);
  await Promise.all([rebooted.kill(), child.kill()]);
});

test('what Coppice lacks is refused by name', async () => {
  const create = (more) => ['POST', '/v2/sandboxes', { templateID: 'base', ...more }];
  const cases = {
    egressProxy: ['PUT', `/sandboxes/${sandbox.sandboxId}/network`, { egressProxy: { address: 'a.invalid:1' } }],
    'the MCP gateway': create({ mcp: {} }),
    'workload identity': create({ iam: {} }),
  };
  for (const [feature, request] of Object.entries(cases)) {
    const { status, body } = await local.request(...request);
    assert.deepEqual(
      [status, body.message.startsWith(`Coppice does not support ${feature}`)],
      [400, true],
      body.message,
    );
  }
});

test('a create from the code interpreter, before it is built, says how to build it', async () => {
  const { status, body } = await local.request('POST', '/v2/sandboxes', { templateID: 'code-interpreter-v1' });
  assert.equal(status, 404);
  assert.match(body.message, /coppice template add code-interpreter/);
});
