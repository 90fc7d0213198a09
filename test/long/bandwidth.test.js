/** A limit makes work take at least so long, on any machine. `npm run bench -- neighbours` measures what it is for. */
import assert from 'node:assert/strict';
import { rmSync } from 'node:fs';
import { test } from 'node:test';
import { sh } from '../support/client.js';
import { scratchFolder } from '../support/processes.js';
import { startSites } from '../support/sites.js';
import { startHosts } from '../support/two-hosts.js';

const diskMb = 4;
const networkMb = 1;

test("a fork's disk, network and volumes keep to their limits", async (t) => {
  const folder = scratchFolder();
  const sites = await startSites(folder, ['site.test']);
  const cluster = await startHosts(1, {
    ...sites.variables,
    COPPICE_VM_DISK_MB_PER_SECOND: String(diskMb),
    COPPICE_VM_NETWORK_MB_PER_SECOND: String(networkMb),
  });
  t.after(() => cluster.destroy().finally(() => rmSync(folder, { recursive: true })));
  const volume = await cluster.createVolume('data');
  await volume.writeFile('/file', new Blob([Buffer.alloc(8 << 20)]));
  const [child] = await cluster.fork(await cluster.create({ volumeMounts: { '/data': 'data:ro' } }));

  for (const [what, megabytes, limit, command] of [
    ['disk', 48, diskMb, 'dd if=/dev/zero of=file bs=1M count=48 oflag=direct'],
    ['download', 8, networkMb, 'curl -fsS -o /dev/null http://site.test/large'],
    ['upload', 8, networkMb, 'head -c 8M /dev/zero | curl -fsS -T - http://site.test/'],
    ['volume', 8, networkMb, 'cat /data/file > /dev/null'],
  ]) {
    const startedAt = performance.now();
    await sh(child, command);
    const rate = (1000 * megabytes) / (performance.now() - startedAt);
    t.diagnostic(`${what}: ${rate.toFixed(2)} MiB/s, with a limit of ${limit}`);
    assert.ok(rate < 1.25 * limit, what);
  }
});
