/** Well-formed replies of a guest that could cost the host far more than they cost the guest. */
import assert from 'node:assert/strict';
import { once } from 'node:events';
import { constants } from 'node:fs';
import { createServer } from 'node:http';
import { test } from 'node:test';
import { filesystemService } from '../../dist/host/server/envd/filesystem-service.js';
import { bytes, FieldReader, text, u32, u64 } from '../../dist/host/guest/fields.js';
import { GuestFiles } from '../../dist/host/guest/files.js';
import { Watcher } from '../../dist/host/guest/watcher.js';
import { proxyToPort } from '../../dist/host/server/port-proxy.js';
import { runToEnd, repository } from '../support/processes.js';

const join = (...parts) => Buffer.concat(parts.flat());
const entry = (name, mode, size = 0) =>
  join(text(name), u32(mode), u32(mode), u64(size), u64(0), u32(0), u32(0), u32(0), ['', '', ''].map(text), u32(0));
const listing = (entries) => join(u64(0), entries);
const event = (mask, name) => join(u32(1), u32(mask), u32(0), bytes(Buffer.from(`${name}\0`)));
const madeFolder = 0x40000100;
const movedFolder = 0x40000080;

/** An operation with a list of replies gives them in turn, and then the last for ever. */
function guestThatReplies(replies) {
  const all = { findUser: join(u32(1), u32(1), text('/home')), openWatcher: u32(1), addWatch: u32(1), ...replies };
  const agent = async (operation) => {
    const reply = all[operation] ?? Buffer.of();
    return new FieldReader(Array.isArray(reply) ? (reply.length > 1 ? reply.shift() : reply[0]) : reply);
  };
  return { agent, files: new GuestFiles(agent) };
}

function contextOf(guest) {
  const sandbox = { guest, defaults: { user: 'user' } };
  return { requestHeader: new Headers(), values: { get: () => sandbox } };
}

async function changesAfter(read, entries) {
  const guest = guestThatReplies({ read, readDirectory: [listing([]), listing(entries)] });
  const changes = await (await Watcher.open(guest, '/', true)).read(true);
  return changes.map(({ kind, name }) => `${kind} ${name}`);
}

test('files that were written before their new folder could be watched have their write events', async () => {
  const entries = [
    entry('full', constants.S_IFREG, 1),
    entry('empty', constants.S_IFREG),
    entry('link', constants.S_IFLNK, 4),
  ];
  const made = ['create new', 'create new/full', 'write new/full', 'create new/empty', 'create new/link'];
  assert.deepEqual(await changesAfter(event(madeFolder, 'new'), entries), made);
  assert.deepEqual(await changesAfter(event(movedFolder, 'new'), entries), made.toSpliced(2, 1));
});

test('a large new folder is reported whole, or the watcher says that changes are lost', async () => {
  const files = (count, length) => Array(count).fill(entry('f'.repeat(length), constants.S_IFREG, 1));
  assert.equal((await changesAfter(event(madeFolder, 'new'), files(10_000, 1))).length, 20_001);
  await assert.rejects(changesAfter(event(madeFolder, 'new'), files(5000, 4000)), /some are lost/);
});

test('a watcher takes no more events than it asked for', async () => {
  await assert.rejects(changesAfter(join(Array(10_000).fill(event(2, 'f'))), []), { name: 'GuestProtocolError' });
});

test("a listing is charged for each copy of a folder's path, and a home folder is bounded", async () => {
  const wide = listing(Array(200).fill(entry('f', constants.S_IFREG)));
  const guest = guestThatReplies({ readDirectory: [listing([entry('d'.repeat(1 << 20), constants.S_IFDIR)]), wide] });
  const listed = filesystemService.listDir({ path: '/', depth: 2 }, contextOf(guest));
  await assert.rejects(listed, /A listing may have at most/);
  const homeless = guestThatReplies({ findUser: join(u32(1), u32(1), text('h'.repeat(1 << 20))) });
  await assert.rejects(filesystemService.remove({ path: 'file' }, contextOf(homeless)), /at most 4096 bytes/);
});

test("a command's label of a million wrong items is dropped within a small heap", async () => {
  const script = `
    import { Commands } from './dist/host/guest/commands.js';
    import { bytes, FieldReader, u32, u64 } from './dist/host/guest/fields.js';
    const label = Buffer.from(JSON.stringify({ cmd: 'x', args: Array(1e6).fill(1), envs: {}, terminal: false }));
    const reply = Buffer.concat([u32(0), u64(1), bytes(Buffer.alloc(16)), u32(7), u32(2), u32(0), bytes(label)]);
    const commands = new Commands(async () => new FieldReader(reply));
    await commands.load();
    console.log(commands.find(() => true).label.args.length);`;
  const command = [process.execPath, '--max-old-space-size=96', '--input-type=module', '-e', script];
  const { status, stdout } = await runToEnd(command, {}, { cwd: repository });
  assert.deepEqual([status, stdout], [0, '0\n']);
});

test("whatever a guest's server answers, its caller gets an answer or a cut", { timeout: 60_000 }, async (t) => {
  const answers = {
    'HTTP/1.1 101 Switching\r\nconnection: upgrade\r\nupgrade: x\r\n\r\n': 502,
    'HTTP/1.1 000 None\r\n\r\n': 'cut',
    'HTTP/1.1 200 OK\r\nx: \x01\r\n\r\n': 502,
    'HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\nshort': 'cut',
    'HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\nnonsense\r\n': 'cut',
    'HTTP/1.1 200 OK\r\ntrailer: x\r\n__proto__: x\r\ncontent-length: 0\r\n\r\n': 200,
    '\xff\x00': 502,
  };
  let sandbox;
  const server = createServer((request, response) => void proxyToPort(sandbox, 80, request, response, false));
  await once(server.listen(0, '127.0.0.1'), 'listening');
  t.after(() => server.close().closeAllConnections());
  for (const [answer, expected] of Object.entries(answers)) {
    for (const httpsPorts of [[], [80]]) {
      const guest = guestThatReplies({ connect: u32(1), read: [Buffer.from(answer, 'latin1'), Buffer.of()] });
      sandbox = { guest, ingress: { httpsPorts } };
      const outcome = await fetch(`http://127.0.0.1:${server.address().port}`, { signal: AbortSignal.timeout(10_000) })
        .then((response) => response.text().then(() => response.status))
        .catch((error) => (error.name === 'TimeoutError' ? 'hung' : 'cut'));
      assert.equal(outcome, httpsPorts.length > 0 ? 502 : expected, JSON.stringify(answer));
    }
  }
});
