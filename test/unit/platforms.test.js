import assert from 'node:assert/strict';
import { test } from 'node:test';
import { createBuildControlActivities } from '../../dist/activities/build.js';
import { readConfig } from '../../dist/domain/process/config.js';
import { platformSchema } from '../../dist/domain/fleet/machine.js';
import { hostsForSandbox } from '../../dist/domain/fleet/placement.js';
import { hardwareOf } from '../../dist/host/vmm/choose.js';
import { ensureBaseTemplate } from '../../dist/workers/base-template.js';
import { inActivity } from '../support/activities.js';

const cpuInfo = (stepping) => `processor\t: 0
vendor_id\t: GenuineIntel
cpu family\t: 6
model\t\t: 85
model name\t: Intel(R) Xeon(R) Platinum
stepping\t: ${stepping}
microcode\t: 0x1
`;
const vmm = { driver: 'firecracker', vmmVersion: '1.16.1' };
const platformOf = (stepping, release) => platformSchema.parse({ ...vmm, ...hardwareOf(cpuInfo(stepping), release) });
const platforms = {
  skylake: platformOf(4, '6.1.0-37-amd64'),
  'cascade-5.10': platformOf(7, '5.10.238-234.956.amzn2.x86_64'),
  'cascade-6.8': platformOf(7, '6.8.0-60-generic'),
  'cascade-6.12': platformOf(7, '6.12.32+bpo-amd64'),
};
const oldRecord = platformSchema.parse({ ...vmm, cpu: 'GenuineIntel/6/85' });

const hostOf = (hostId, platform = platforms[hostId], roomMb = 8000) => ({
  hostId,
  platform,
  generation: 1,
  revokedGeneration: 0,
  draining: false,
  reportedAt: Date.now(),
  leaseMs: 1e6,
  memory: { roomMb, promisedMb: 8000 - roomMb, capacityMb: 8000 },
  cache: { snapshotIds: [] },
  sandboxes: 0,
});
const fleet = Object.keys(platforms).map((hostId) => hostOf(hostId));
const rank = (platform, hosts = fleet, more = {}) =>
  hostsForSandbox(hosts, { machine: { memoryMb: 512, platform }, ...more }, Date.now(), () => 0).map(
    ({ hostId }) => hostId,
  );

test('a snapshot goes only to hosts with its stepping, and with its kernel series or a newer one', () => {
  assert.deepEqual(rank(platforms.skylake), ['skylake']);
  assert.deepEqual(rank(platforms['cascade-5.10']), ['cascade-5.10', 'cascade-6.8', 'cascade-6.12']);
  assert.deepEqual(rank(platformOf(7, '6.8.12')), ['cascade-6.8', 'cascade-6.12']);
  assert.deepEqual(rank(platforms['cascade-6.12']), ['cascade-6.12']);
  assert.throws(() => rank(platformOf(7, '7.0.1')), /No host runs .*GenuineIntel\/6\/85, stepping 7, Linux 7\.0/);
});

test('a snapshot or a host that names no stepping or kernel is placed by the rest', () => {
  assert.deepEqual(rank(oldRecord), Object.keys(platforms));
  assert.deepEqual(rank(platforms.skylake, [hostOf('old', oldRecord)]), ['old']);
  assert.deepEqual(rank(platformOf('unknown', '6.8.0')), ['cascade-6.8', 'cascade-6.12']);
  assert.throws(() => rank({ ...oldRecord, cpu: 'GenuineIntel/6/106' }), { type: 'NoCapacity' });
});

test('a checkpoint whose home is gone tries first the hosts that are no older than it', () => {
  const hosts = fleet.map((host) => ({ ...host, draining: host.hostId === 'cascade-6.8' }));
  const checkpoint = { snapshot: { snapshotId: 's', hostId: 'cascade-6.8' }, stayHome: true };
  assert.deepEqual(rank(platforms['cascade-5.10'], hosts, checkpoint), ['cascade-6.12', 'cascade-5.10']);
});

const catalogOf = (hosts, platform) => {
  const build = { buildId: 'b', fingerprint: 'another', machine: { platform } };
  return {
    fleet: { read: async () => hosts },
    templates: { find: async () => ({ tags: [{ tag: 'default', buildId: 'b' }], builds: [build] }) },
  };
};

test('`base` is rebuilt by a host unless another would then be unable to run it', async () => {
  async function rebuilds(hostId, built, others) {
    let hasRebuilt = false;
    const client = { workflow: { execute: async () => (hasRebuilt = true) } };
    const hosts = [hostId, ...others].map((id) => hostOf(id));
    await ensureBaseTemplate({ ...readConfig({}), hostId }, platforms[hostId], catalogOf(hosts, built), client);
    return hasRebuilt;
  }
  assert.equal(await rebuilds('cascade-5.10', platforms['cascade-6.8'], ['cascade-6.8']), true);
  assert.equal(await rebuilds('cascade-6.8', platforms['cascade-5.10'], ['cascade-5.10']), false);
  assert.equal(await rebuilds('cascade-6.12', platforms['cascade-5.10'], ['cascade-6.8']), false);
  assert.equal(await rebuilds('cascade-6.8', platforms['cascade-5.10'], ['cascade-6.12']), true);
  assert.equal(await rebuilds('skylake', platforms['cascade-6.8'], ['cascade-6.8']), false);
  assert.equal(await rebuilds('cascade-6.8', oldRecord, ['skylake']), true);
});

test('a build prefers the oldest kernel, and never goes on on one older than its last step', async () => {
  const hosts = [hostOf('skylake'), hostOf('cascade-6.12'), hostOf('cascade-5.10', undefined, 4000)];
  const { chooseBuildHost } = createBuildControlActivities(catalogOf(hosts, platforms['cascade-5.10']));
  const choose = (wish) => inActivity(() => chooseBuildHost({ memoryMb: 512, ...wish }));
  assert.equal(await choose({}), 'cascade-5.10');
  assert.equal(await choose({ platform: platforms['cascade-6.8'], hostId: 'cascade-5.10' }), 'cascade-6.12');
});
