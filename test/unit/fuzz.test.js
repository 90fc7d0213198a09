/** Seeded bad input for what reads a guest's or a store's bytes. Each is accepted or refused by name, in bounded memory. */
import assert from 'node:assert/strict';
import { createHash } from 'node:crypto';
import { constants } from 'node:fs';
import { Duplex } from 'node:stream';
import { test } from 'node:test';
import { setImmediate as nextTurn } from 'node:timers/promises';
import { setFlagsFromString } from 'node:v8';
import { runInNewContext } from 'node:vm';
import { sha256 } from '../../dist/domain/keys.js';
import { Commands } from '../../dist/host/guest/commands.js';
import { bytes, FieldReader, text, u32, u64 } from '../../dist/host/guest/fields.js';
import { GuestFiles } from '../../dist/host/guest/files.js';
import { flushingZeros, frame, frameTypes } from '../../dist/host/guest/frames.js';
import { GuestLink } from '../../dist/host/guest/link.js';
import { Watcher } from '../../dist/host/guest/watcher.js';
import { readQuestion, takeAddresses } from '../../dist/host/network/dns-message.js';
import { extentsIn, PageMapBuilder } from '../../dist/storage/page-map.js';
import { encodeManifest, manifestKey, readManifest, tableKey } from '../../dist/storage/remote/manifest.js';
import { mutator } from '../support/mutate.js';
import { seed, seededRandom } from '../support/property.js';

const inputs = 100_000;
const options = { timeout: 300_000 };
const random = seededRandom();
const mutate = mutator(random);
const pick = (choices) => choices[Math.floor(random() * choices.length)];
const join = (...fields) => Buffer.concat(fields);
const over = new Error('The input is over');
Error.stackTraceLimit = 1;

setFlagsFromString('--expose-gc');
const collectGarbage = runInNewContext('gc');
function retainedMb() {
  // Buffers are freed on another thread, which the second collection waits for.
  collectGarbage();
  collectGarbage();
  const { heapUsed, arrayBuffers } = process.memoryUsage();
  return (heapUsed + arrayBuffers) / 2 ** 20;
}

/** A run in which nearly all inputs go one way has tested little. */
async function fuzz(t, isRefusal, feed) {
  const counts = { accepted: 0, refused: 0 };
  const before = retainedMb();
  const peakBefore = process.resourceUsage().maxRSS;
  for (let index = 0; index < inputs; index++) {
    try {
      await feed();
      counts.accepted++;
    } catch (error) {
      if (!isRefusal(error)) assert.fail(`Input ${index} of seed ${seed}: ${error.stack}`);
      counts.refused++;
    }
  }
  t.diagnostic(JSON.stringify(counts));
  assert.ok(Math.min(counts.accepted, counts.refused) > inputs / 200, JSON.stringify(counts));
  assert.ok(retainedMb() < before + 16, 'memory was kept');
  assert.ok(process.resourceUsage().maxRSS < peakBefore + 512 * 1024, 'one input took too much memory');
}

const isGuestRefusal = (error) => error === over || error.name === 'GuestProtocolError' || error.type === 'Busy';

test('the link takes 100,000 damaged streams', options, (t) => {
  const reply = (id, body) => bytes(join(u32(id), u32(0), Buffer.from(body)));
  const replies = join(reply(2, 'second'), reply(1, 'first'));
  const payloads = [
    join(u32(1), u32(0), u64(0)),
    join(u64(0), replies.subarray(0, 9)),
    join(u64(0), replies.subarray(9)),
  ];
  return fuzz(t, isGuestRefusal, async () => {
    // Half of the faults are inside whole frames, and so get past the framing.
    const damaged = random() < 0.5 ? pick(payloads) : undefined;
    const frames = payloads.map((payload, index) =>
      frame(index === 0 ? frameTypes.welcome : frameTypes.data, payload === damaged ? mutate(payload) : payload),
    );
    const stream = damaged ? join(...frames) : mutate(join(...frames));
    const cut = Math.floor(random() * stream.length);
    const socket = new Duplex({
      read() {},
      write(data, _encoding, done) {
        if (data.length > flushingZeros.length) {
          const nonce = data.subarray(flushingZeros.length + 7, flushingZeros.length + 23);
          for (const piece of [nonce, stream.subarray(0, cut), stream.subarray(cut)]) this.push(piece);
        }
        done();
      },
    });
    const link = new GuestLink();
    const answers = Promise.allSettled([link.request(9, []), link.request(9, [])]);
    link.attach({ connect: async () => socket, shouldRetry: () => false });
    await nextTurn();
    link.close(over);
    for (const { reason } of await answers) if (reason) throw reason;
  });
});

const entry = (name, mode) =>
  join(
    ...[text(name), u32(mode), u32(mode), u64(5), u64(1), u32(2), u32(0), u32(0), text('root'), text('root'), text('')],
    bytes(join(text('key'), bytes(Buffer.from('value')))),
  );
const listed = (stage) => join(u64(1), bytes(Buffer.alloc(16)), u32(7), u32(stage), u32(0), bytes(Buffer.from('{}')));
const validReplies = {
  findUser: join(u32(1), u32(1), text('/home')),
  spawn: u32(7),
  listProcesses: join(u32(0), listed(2), listed(2)),
  readOutput: join(u64(0), u32(1), u32(0), bytes(join(u32(1), bytes(Buffer.from('out')), u32(2), bytes(Buffer.of(1))))),
  stat: entry('a', constants.S_IFREG),
  readDirectory: join(u64(0), entry('a', constants.S_IFREG), entry('b', constants.S_IFLNK)),
  diskUsage: join(u64(3), u64(2), u64(1)),
  openWatcher: u32(1),
  addWatch: u32(1),
  read: join(u32(1), u32(0x40000100), u32(0), bytes(Buffer.from('new\0'))),
  close: Buffer.of(),
};
const launch = { cmd: 'x', args: [], envs: {}, user: '', directory: '', environment: {}, stdin: false, timeoutMs: 0 };
const watch = (agent) => Watcher.open({ agent, files: new GuestFiles(agent) }, '/', true);
const callers = {
  findUser: (agent) => new GuestFiles(agent).findUser('user'),
  listProcesses: (agent) => new Commands(agent).load(),
  readOutput: async (agent) => (await new Commands(agent).start(launch, () => {})).command.exit,
  stat: (agent) => new GuestFiles(agent).stat('/'),
  readDirectory: (agent) => new GuestFiles(agent).list('/'),
  diskUsage: (agent) => new GuestFiles(agent).diskUsage(),
  read: async (agent) => (await watch(agent)).read(true),
};

test("the readers of the agent's replies take 100,000 damaged ones", options, (t) =>
  fuzz(t, isGuestRefusal, () => {
    const damaged = pick(Object.keys(callers));
    let left = 12;
    return callers[damaged](async (operation) => {
      if (left-- < 0) throw over;
      return new FieldReader(operation === damaged ? mutate(validReplies[operation]) : validReplies[operation]);
    });
  }),
);

test('a guest whose lists and folders never end is cut off', options, async () => {
  const endless = [
    [callers.listProcesses, { listProcesses: join(u32(1), listed(2)) }],
    [callers.readDirectory, { readDirectory: u64(1) }],
    [watch, { readDirectory: join(u64(0), entry('deeper', constants.S_IFDIR)) }],
    [watch, { readDirectory: join(u64(0), entry('d'.repeat(100_000), constants.S_IFDIR)) }],
    [watch, { readDirectory: join(u64(0), ...Array.from({ length: 3000 }, () => entry('wide', constants.S_IFDIR))) }],
  ];
  for (const [caller, replies] of endless) {
    let budget = 100 << 20;
    const agent = async (operation, ...fields) => {
      const reply = replies[operation] ?? validReplies[operation];
      if ((budget -= 1000 + reply.length + join(...fields).length) < 0) throw over;
      return new FieldReader(reply);
    };
    await assert.rejects(caller(agent), (error) => error !== over && isGuestRefusal(error));
  }
});

test('the manifest reader takes 100,000 damaged manifests', options, (t) => {
  const mapOf = (pages) => {
    const builder = new PageMapBuilder(pages);
    for (const page of [0, 100, 9000]) builder.add(page, 3, sha256(String(page % 9)), page % 4000);
    return builder.finish();
  };
  const platform = { driver: 'qemu', vmmVersion: '7', cpu: 'emulated' };
  const machine = { cpuCount: 1, memoryMb: 128, diskMb: 128, platform };
  const valid = {
    snapshotId: 'a',
    machine,
    takenAt: 1,
    deviceState: Buffer.of(1),
    memory: mapOf(32768),
    disk: mapOf(32768),
  };
  const { root, newTables } = encodeManifest(valid, {});
  const [[validId, validTable]] = newTables;
  // Nearly all get a right checksum, or nothing behind it would be reached.
  const seal = (body) => join(body, createHash('sha256').update(body).digest());
  const damage = (data) => (random() < 0.05 ? mutate(data) : seal(mutate(data.subarray(0, -32))));
  const rootBody = root.subarray(0, -32).toString('latin1');
  const otherDigit = (digit) => (random() < 0.02 ? pick([...'0123456789-e']) : digit);

  return fuzz(
    t,
    (error) => error.type === 'Corrupt',
    async () => {
      const kind = pick(['table', 'root', 'numbers']);
      const table = kind === 'table' ? damage(validTable) : validTable;
      const body =
        kind === 'numbers' ? rootBody.replace(/\d/g, otherDigit) : rootBody.replaceAll(validId, sha256(table));
      const sealed = seal(Buffer.from(body, 'latin1'));
      const objects = {
        [manifestKey('a')]: kind === 'root' ? damage(sealed) : sealed,
        [tableKey(sha256(table))]: table,
      };
      const { snapshot } = await readManifest({ get: async (key) => objects[key] && { data: objects[key] } }, 'a');
      for (const map of [snapshot.memory, snapshot.disk]) {
        let end = 0;
        for (const { page, pages, sourcePage } of extentsIn(map)) {
          assert.ok(page >= end && (end = page + pages) <= map.pages && sourcePage + pages <= 4096);
        }
      }
    },
  );
});

test('the DNS forwarder takes 100,000 damaged queries and answers', options, (t) => {
  const query = Buffer.from('12340100000100000000000001610474657374000001' + '0001', 'hex');
  const records = Buffer.from('c00c000500010000003c0002c00c' + 'c00c000100010000003c0004c633640a', 'hex');
  return fuzz(
    t,
    (error) => error === over,
    () => {
      const question = readQuestion(mutate(query));
      if (!question) throw over;
      assert.match(question.name, /^[\w.-]{0,255}$/);
      const answer = join(question.query, mutate(records));
      answer.writeUInt16BE(pick([1, 2, 0xffff]), 6);
      for (const address of takeAddresses(answer, question)) assert.match(address, /^\d+(\.\d+){3}$/);
    },
  );
});
