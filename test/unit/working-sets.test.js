/** Working sets, what a manifest says of them, and the framing that carries pages to the daemon. */
import assert from 'node:assert/strict';
import { randomBytes } from 'node:crypto';
import { test } from 'node:test';
import { deflateRawSync } from 'node:zlib';
import { sha256 } from '../../dist/domain/keys.js';
import { MessageReader, writeMessage } from '../../dist/storage/daemon/framing.js';
import { unwrap, wrap } from '../../dist/storage/envelope.js';
import { overlay, PageMapBuilder, pagesPerMb, runsOf } from '../../dist/storage/page-map.js';
import { joinRuns, pagesIn, runsInside, runsOutside } from '../../dist/storage/page-runs.js';
import { decodeRoot, encodeManifest, readTables, tableKey } from '../../dist/storage/remote/manifest.js';
import { planStartRanges, startRangesSchema } from '../../dist/storage/remote/start-ranges.js';
import { decodeSnapshot, encodeSnapshot } from '../../dist/storage/snapshot-file.js';
import {
  decodeWorkingSet,
  encodeWorkingSet,
  inheritWorkingSet,
  locateWorkingSet,
  rehearsedWorkingSet,
  workingSetLimits,
} from '../../dist/storage/working-set.js';
import { seededRandom } from '../support/property.js';

const random = seededRandom();
const below = (limit) => Math.floor(random() * limit);
const randomRuns = (count, pages, longest) =>
  Array.from({ length: count }, () => [below(pages - longest), 1 + below(longest)]);
const pagesOf = (runs) => [...runs].flatMap(([page, pages]) => Array.from({ length: pages }, (_, at) => page + at));

const machine = {
  cpuCount: 1,
  memoryMb: 512,
  diskMb: 1024,
  platform: { driver: 'qemu', cpu: 'emulated', vmmVersion: '7.2' },
};
const memoryPages = machine.memoryMb * pagesPerMb;
const packs = Array.from({ length: 5 }, (_, number) => sha256(String(number)));

function randomMap(pages) {
  const builder = new PageMapBuilder(pages);
  for (const [page, count] of runsOf(joinRuns(randomRuns(1000, pages, 8)))) {
    builder.add(page, count, packs[below(packs.length)], below(4000));
  }
  return builder.finish();
}

function randomSnapshot() {
  const memory = randomMap(memoryPages);
  const disk = randomMap(machine.diskMb * pagesPerMb);
  const workingSet = rehearsedWorkingSet(memory, randomRuns(500, memory.pages, 8), randomRuns(20, disk.pages, 8));
  return { snapshotId: 'a', machine, takenAt: 1, deviceState: Buffer.from('state'), memory, disk, workingSet };
}

test('runs are joined, subtracted and intersected as sets of pages are', () => {
  for (let round = 0; round < 2000; round++) {
    const some = randomRuns(below(8), 60, 12);
    const others = randomRuns(below(8), 60, 12);
    const a = joinRuns(some);
    const b = joinRuns(others);
    const pages = [...new Set(pagesOf(some))].sort((x, y) => x - y);
    const isOther = Set.prototype.has.bind(new Set(pagesOf(others)));
    assert.deepEqual(pagesOf(runsOf(a)), pages);
    assert.deepEqual(pagesOf(runsInside(a, b)), pages.filter(isOther));
    assert.deepEqual(
      pagesOf(runsOutside(runsOf(a), b)),
      pages.filter((page) => !isOther(page)),
    );
  }
});

test('whatever a guest touches and writes, its working set keeps within its limits and stays small', () => {
  let snapshot = randomSnapshot();
  const hostile = () => [...randomRuns(15_000, memoryPages, 2), ...randomRuns(5, memoryPages, 5000)];
  snapshot.workingSet = rehearsedWorkingSet(snapshot.memory, hostile(), hostile());
  for (let depth = 0; depth < 5; depth++) {
    const changes = [...runsOf(joinRuns(hostile()))].map(([page, pages]) => ({
      page,
      pages,
      source: `layer-${depth}`,
      sourcePage: page,
    }));
    const memory = overlay(snapshot.memory, changes);
    snapshot = { ...snapshot, memory, workingSet: inheritWorkingSet(snapshot, memory) };
    for (const [list, { runs, pages }] of Object.entries(workingSetLimits)) {
      const found = snapshot.workingSet[list];
      assert.ok(found.length > 0 && found.length <= 2 * runs && pagesIn(found) <= pages, list);
    }
    assert.ok(encodeWorkingSet(snapshot.workingSet).length < 24 * 1024);
    assert.deepEqual(decodeSnapshot(encodeSnapshot(snapshot)), snapshot);
  }
});

test('a VM that booted inherits no working set', () => {
  const builder = new PageMapBuilder(memoryPages);
  builder.add(0, 10, 'dump', 0);
  assert.equal(inheritWorkingSet(randomSnapshot(), builder.finish()), undefined);
});

test('a working set of another format, over a limit, outside its image or cut short is left out', () => {
  const snapshot = randomSnapshot();
  const decode = (...numbers) => decodeWorkingSet(deflateRawSync(Uint32Array.from(numbers)), snapshot);
  assert.deepEqual([...decode(1, 0, 1, 5, 2, 0, 0, 0).memory], [5, 2]);
  assert.equal(decode(2, 0, 1, 5, 2, 0, 0, 0), undefined);
  assert.equal(decode(1, 0, 1, 5, 2, 0, 0), undefined);
  assert.equal(decode(1, 0, 1, memoryPages - 1, 2, 0, 0, 0), undefined);
  assert.equal(decode(1, 0, 1, 0, workingSetLimits.memory.pages + 1, 0, 0, 0), undefined);
  assert.equal(decode(1, 0, 2 ** 32 - 1), undefined);
  assert.equal(decodeWorkingSet(deflateRawSync(Buffer.alloc(1 << 24)), snapshot), undefined);
});

test("a manifest's root alone gives the snapshot, and the tables give it whatever is wrong with the root's extras", async () => {
  const snapshot = randomSnapshot();
  const { root, newTables, tables } = encodeManifest(snapshot, {}, []);
  assert.deepEqual(await readTables({}, decodeRoot(root)), { snapshot, tables });

  const objects = new Map([...newTables].map(([tableId, data]) => [tableKey(tableId), { data }]));
  const { header, part } = unwrap('manifest', { parse: (value) => value }, root);
  const { workingSet, ...withoutSet } = snapshot;
  const garbage = () => [randomBytes(50), deflateRawSync(randomBytes(1600)), deflateRawSync(randomBytes(7))][below(3)];
  const range = { packId: packs[0], chunk: 60, chunks: 10, needed: 0, offset: 0, bytes: 2 ** 40 };
  for (const [start, parts] of [
    [undefined, []],
    [header.start, []],
    [{ format: 2, ranges: [] }, [part(1), part(2), part(3)]],
    [{ format: 1, ranges: [range] }, [part(1), part(2), part(3)]],
    ...Array.from({ length: 10 }, () => [header.start, [garbage(), garbage(), garbage()]]),
  ]) {
    const damaged = decodeRoot(wrap('manifest', { ...header, start }, [part(0), ...parts]));
    assert.deepEqual(await readTables({ get: async (key) => objects.get(key) }, damaged), {
      snapshot: withoutSet,
      tables,
    });
  }
  assert.ok(workingSet.memory.length > 0);
});

test('start ranges cover the working set, and are within what a reader accepts', async () => {
  const places = Array.from({ length: 64 }, (_, chunk) => ({ offset: 2336 + 1000 * chunk, bytes: 1000 }));
  for (let round = 0; round < 20; round++) {
    const located = locateWorkingSet(randomSnapshot());
    for (const found of located.values()) {
      // Sparser, so that there are gaps.
      const thin = (runs) => joinRuns([...runsOf(runs)].filter(() => random() < 0.03));
      found.nearby = thin(found.nearby);
      found.needed = joinRuns([...runsOf(found.nearby)].filter(() => random() < 0.5));
    }
    const ranges = startRangesSchema.parse(await planStartRanges(located, { index: async () => places }));
    for (const [packId, { needed, nearby }] of located) {
      const covered = (length) =>
        joinRuns(
          ranges.filter((range) => range.packId === packId).map((range) => [64 * range.chunk, 64 * range[length]]),
        );
      assert.deepEqual([...runsOutside(runsOf(needed), covered('needed'))], []);
      assert.deepEqual([...runsOutside(runsOf(nearby), covered('chunks'))], []);
    }
    for (const { chunk, chunks, offset, bytes } of ranges) {
      assert.deepEqual([offset, offset + bytes], [chunk && places[chunk].offset, 2336 + 1000 * (chunk + chunks)]);
    }
  }
});

function streamOf(messages, takesBytes) {
  const pieces = [];
  const socket = { cork() {}, uncork() {}, write: (piece) => pieces.push(Buffer.from(piece)) };
  for (const message of messages) writeMessage(socket, message, takesBytes);
  return Buffer.concat(pieces);
}

test('calls arrive whole however their stream is cut, and an older daemon gets lines of base64', () => {
  const bytes = () => [Buffer.alloc(0), Buffer.from('\n{"id":1}\n7\n'), randomBytes(below(3000))][below(3)];
  const calls = Array.from({ length: 300 }, (_, id) => ({
    id,
    args: Array.from({ length: below(3) }, () => ['é\n', bytes(), [{ page: id, data: bytes() }]][below(3)]),
  }));
  const stream = streamOf(calls, true);
  const reader = new MessageReader();
  const received = [];
  for (let at = 0; at < stream.length;) received.push(...reader.read(stream.subarray(at, (at += 1 + below(200)))));
  assert.deepEqual(received, calls);
  assert.equal(
    streamOf([{ args: [{ data: Buffer.from('page') }] }], false).toString(),
    '{"args":[{"data":"cGFnZQ=="}]}\n',
  );
  for (const malformed of ['999999999999\n', 'word\n', '1\nx1\n', '1\nx{"a":{"$bytes":2}}\n']) {
    assert.throws(() => [...new MessageReader().read(Buffer.from(malformed))], RangeError);
  }
});
