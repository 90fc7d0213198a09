import assert from 'node:assert/strict';
import { rmSync } from 'node:fs';
import { test } from 'node:test';
import { FleetSurveyor } from '../../dist/storage/catalog/fleet-surveyor.js';
import { Fleet } from '../../dist/storage/catalog/fleet.js';
import { FolderStore } from '../../dist/storage/stores/folder-store.js';
import { scratchFolder } from '../support/processes.js';

const reportOf = (hostId, beat) => ({
  hostId,
  beat,
  url: 'http://127.0.0.1:1',
  generation: 1,
  leaseMs: 8000,
  reportedAt: Date.now(),
  platform: { driver: 'qemu', vmmVersion: '7', cpu: 'emulated' },
  sandboxes: 0,
  snapshotsNotDurable: 0,
  memory: { capacityMb: 1, usedMb: 0, promisedMb: 0, roomMb: 1 },
  cache: { usedMb: 0, limitMb: 0, snapshotIds: [] },
});

test("a report that cannot be fetched hides no other host's silence, and an outage of the store begins all anew", async (t) => {
  const folder = scratchFolder();
  t.after(() => rmSync(folder, { recursive: true }));
  const store = new FolderStore(folder);
  const fleet = new Fleet(store);
  const surveyor = new FleetSurveyor(fleet);
  for (const hostId of ['dead', 'live']) await fleet.reports.put(hostId, reportOf(hostId, 1));
  await surveyor.look(true);

  await fleet.reports.put('live', reportOf('live', 2));
  const get = store.get.bind(store);
  const refusal = t.mock.method(store, 'get', (key) => (key.endsWith('live') ? Promise.reject(new Error()) : get(key)));
  assert.equal((await surveyor.look(true)).hosts.length, 2);
  assert.equal(surveyor.silenceOf('dead', 0).beat, 1);
  refusal.mock.restore();
  assert.equal((await surveyor.look(true)).hosts.find(({ hostId }) => hostId === 'live').beat, 2);

  t.mock.method(store, 'page', () => Promise.reject(new Error('it is down')));
  await assert.rejects(surveyor.look(true), /it is down/);
  assert.equal(surveyor.silenceOf('dead', 0), undefined);
});
