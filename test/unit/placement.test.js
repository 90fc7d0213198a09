import assert from 'node:assert/strict';
import { test } from 'node:test';
import { createBuildControlActivities } from '../../dist/activities/build.js';
import { hostsForSandbox } from '../../dist/domain/fleet/placement.js';
import { TemplateBoots } from '../../dist/storage/catalog/template-boots.js';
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

test('a sandbox goes where its layers are, until that host is busy', () => {
  const query = {
    machine: { memoryMb: 512, platform: hostOf('').platform },
    snapshot: { snapshotId: 's', layerIds: ['os', 'env', 'own'] },
  };
  const withLayers = (hostId, layerIds, more) => hostOf(hostId, { cache: { snapshotIds: [], layerIds }, ...more });
  const ranked = (more) =>
    hostsForSandbox(
      [hostOf('bare'), withLayers('os', ['os']), withLayers('env', ['os', 'env'], more)],
      query,
      Date.now(),
      Math.random,
    ).map(({ hostId }) => hostId);
  assert.deepEqual(ranked(), ['env', 'os', 'bare']);
  assert.deepEqual(ranked({ sandboxes: 8 }), ['os', 'bare', 'env']);
});

test("a template is booted for another platform only where its own hosts are gone or full, and a sandbox's snapshot never", async () => {
  const on = (vmmVersion) => ({ ...hostOf('').platform, vmmVersion });
  const bootOn = (vmmVersion) => ({
    snapshot: { snapshotId: vmmVersion },
    machine: { memoryMb: 512, platform: on(vmmVersion) },
  });
  const full = { memory: { roomMb: 0, capacityMb: 8000 } };
  async function resolve(hosts, more) {
    const asked = [];
    const catalog = {
      fleet: { recent: async () => hosts },
      templates: { resolve: async () => ({ template: {}, build: { ...bootOn('7'), ...more } }), async noteUse() {} },
    };
    const workflows = {
      start: async ({ platform }) => asked.push(`start ${platform.vmmVersion}`),
      run: async ({ platform }) => asked.push(`wait ${platform.vmmVersion}`) && bootOn(platform.vmmVersion),
    };
    return [(await new TemplateBoots(catalog, workflows).resolve('t')).build.snapshot.snapshotId, ...asked];
  }
  const newer = hostOf('new', { platform: on('10') });
  assert.deepEqual(await resolve([]), ['7']);
  assert.deepEqual(await resolve([hostOf('old', full)]), ['7']);
  assert.deepEqual(await resolve([hostOf('old'), newer]), ['7']);
  assert.deepEqual(await resolve([hostOf('old', full), newer]), ['7', 'start 10']);
  assert.deepEqual(await resolve([hostOf('old', { draining: true }), newer]), ['10', 'wait 10']);
  assert.deepEqual(await resolve([hostOf('old', full), newer], { boots: [bootOn('10')] }), ['10']);
  assert.deepEqual(await resolve([newer], { sandboxId: 'box' }), ['7']);
});
