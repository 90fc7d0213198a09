import assert from 'node:assert/strict';
import { test } from 'node:test';
import { createBuildControlActivities } from '../../dist/activities/build.js';
import { inActivity } from '../support/activities.js';

const hostOf = (hostId, more) => ({
  hostId,
  generation: 1,
  revokedGeneration: 0,
  draining: false,
  reportedAt: Date.now(),
  leaseMs: 1e6,
  cpus: 4,
  platform: { driver: 'qemu', vmmVersion: '7', cpu: 'emulated' },
  sandboxes: 0,
  cache: { snapshotIds: [] },
  memory: { roomMb: 8000, promisedMb: 0, capacityMb: 8000 },
  ...more,
});

/** How many of the builds each host gets. */
async function spread(hosts, count, wish) {
  const catalog = { fleet: { read: async () => hosts }, templates: { find: async () => undefined } };
  const { chooseBuildHost } = createBuildControlActivities(catalog);
  const chosen = [];
  while (chosen.length < count) chosen.push(await inActivity(() => chooseBuildHost({ memoryMb: 512, ...wish })));
  return hosts.map(({ hostId }) => chosen.filter((each) => each === hostId).length);
}

test('a burst of builds spreads by processors, before any report shows it', async () => {
  assert.deepEqual(await spread([hostOf('a'), hostOf('b'), hostOf('c', { cpus: 8 })], 40), [10, 10, 20]);
});

test('builds and pulls under way count as load', async () => {
  assert.deepEqual(await spread([hostOf('a', { builds: 6 }), hostOf('b')], 10), [2, 8]);
});

test('a step stays with a snapshot that only one host has, however busy that is', async () => {
  assert.deepEqual(await spread([hostOf('a', { builds: 6 }), hostOf('b')], 4, { hostId: 'a' }), [4, 0]);
});
