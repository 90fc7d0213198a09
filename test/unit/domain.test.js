import assert from 'node:assert/strict';
import { test } from 'node:test';
import { readConfig, toVariables } from '../../dist/domain/process/config.js';
import { fileSignature } from '../../dist/domain/http/envd.js';
import { Keys } from '../../dist/domain/keys.js';
import { hostsForSandbox } from '../../dist/domain/fleet/placement.js';
import { fc } from '../support/property.js';

test('sealed variables open only with the same secret, unaltered', () => {
  const keys = new Keys('a'.repeat(32));
  fc.assert(
    fc.property(fc.string({ unit: 'grapheme' }), (text) => {
      const sealed = keys.seal({ TOKEN: text });
      assert.deepEqual(keys.unseal(sealed), { TOKEN: text });
      assert.throws(() => new Keys('b'.repeat(32)).unseal(sealed), /COPPICE_SECRET/);
      assert.throws(() => keys.unseal({ sealed: sealed.sealed.slice(0, -4) }), { type: 'Corrupt' });
    }),
  );
});

test("a file signature matches E2B's", () => {
  const query = new URLSearchParams({ path: 'hello.txt', username: 'user' });
  assert.equal(
    fileSignature(query, 'read', '0tQG31xiMp0IOQfaz9dcwi72L1CPo8e0'),
    'v1_gUtH/s9YCJWgCizjfUxuWfhFE4QSydOWEIIvfLwDr6E',
  );
});

test('settings survive the trip to a child process, and a bad one is named', () => {
  const config = readConfig({
    COPPICE_PORT: '9000',
    COPPICE_TEMPORAL_TLS: 'false',
    COPPICE_S3_ENDPOINT: 'http://127.0.0.1:1',
    COPPICE_VMM: '',
  });
  assert.deepEqual(
    [config.port, config.temporalTls, config.s3Endpoint, config.vmm],
    [9000, false, 'http://127.0.0.1:1', 'auto'],
  );
  assert.deepEqual(readConfig(toVariables(config)), config);
  for (const [name, value] of Object.entries({
    COPPICE_PORT: 'eighty',
    COPPICE_VMM: 'xen',
    COPPICE_API_KEY: 'secret',
    COPPICE_HOST_ID: "a'b",
  })) {
    assert.throws(() => readConfig({ [name]: value }), new RegExp(name));
  }
});

test('placement weighs compatibility, room, cached data and where a paused sandbox lies', () => {
  const platform = { driver: 'qemu', vmmVersion: '7.2', cpu: 'emulated' };
  const host = (hostId, { roomMb = 8000, cached = [], ...rest } = {}) => ({
    hostId,
    platform,
    generation: 1,
    revokedGeneration: 0,
    draining: false,
    reportedAt: 100_000,
    leaseMs: 8000,
    memory: { roomMb, promisedMb: 8000 - roomMb },
    cache: { snapshotIds: cached },
    sandboxes: 0,
    ...rest,
  });
  const query = {
    machine: { memoryMb: 512, platform },
    snapshot: { snapshotId: 's', hostId: 'home' },
    stayHome: false,
  };
  const rank = (hosts, more) =>
    hostsForSandbox(hosts, { ...query, ...more }, 100_000, () => 0).map(({ hostId }) => hostId);

  assert.deepEqual(rank([host('busy', { roomMb: 2000 }), host('idle')]), ['idle', 'busy']);
  assert.deepEqual(rank([host('cold'), host('warm', { roomMb: 7000, cached: ['s'] })]), ['warm', 'cold']);
  assert.deepEqual(rank([host('home', { roomMb: 1000 }), host('idle')]), ['idle', 'home']);
  assert.deepEqual(rank([host('home', { roomMb: 1000 }), host('idle')], { stayHome: true }), ['home', 'idle']);
  assert.deepEqual(rank([host('home', { roomMb: 100 }), host('idle')], { stayHome: true }), ['idle', 'home']);
  assert.deepEqual(rank([{ ...host('warm', { cached: ['s'] }), sandboxes: 4, cpus: 4 }, host('cold')]), [
    'cold',
    'warm',
  ]);
  const unfit = [
    host('lost', { revokedGeneration: 1 }),
    host('draining', { draining: true }),
    host('silent', { reportedAt: 0 }),
  ];
  assert.deepEqual(rank([...unfit, host('other', { platform: { ...platform, vmmVersion: '8.0' } }), host('fit')]), [
    'fit',
    'silent',
  ]);
  assert.throws(() => rank([]), /No host runs qemu 7.2/);
});
