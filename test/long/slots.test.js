import assert from 'node:assert/strict';
import { execFileSync } from 'node:child_process';
import { readdirSync, readlinkSync } from 'node:fs';
import { test } from 'node:test';
import { sh } from '../support/client.js';
import { Local } from '../support/local.js';
import { standbysIn } from '../support/processes.js';
import { until } from '../support/wait.js';
import { dnsAddress, probeScript, startWorld } from '../support/world.js';

const a = '198.51.100.10';
const b = '198.51.100.11';

test('200 sandboxes in turn through a pool of one slot: no stall, never the wrong guest or rules, no leak', async (t) => {
  const world = await startWorld([a, b], {});
  t.after(world.stop);
  const local = await Local.start({ COPPICE_NETWORK_DNS: dnsAddress, COPPICE_NETWORK_SLOTS: '1' });
  t.after(() => local.destroy());
  const source = await local.create();
  const server =
    "import socket; s = socket.create_server(('', 80))\nwhile 1: c = s.accept()[0]; c.recv(999); c.send(b'HTTP/1.0 200 OK\\r\\n\\r\\n' + open('/run/coppice/sandbox-id', 'rb').read()); c.close()";
  await sh(source, 'python3 -c "$S" &>/dev/null & until (: </dev/tcp/127.0.0.1/80) 2>/dev/null; do sleep 0.1; done', {
    envs: { S: server },
    user: 'root',
  });
  const { snapshotId } = await source.createSnapshot();
  await source.kill();

  for (let round = 0; round < 200; round++) {
    const [denied, allowed] = round % 3 ? [a, b] : [b, a];
    const sandbox = await local.create({ network: { denyOut: [denied] } }, snapshotId);
    assert.equal(await sh(sandbox, probeScript([`${a}:8080`, `${b}:8080`])), `${allowed}:8080`);
    const headers = { 'e2b-sandbox-id': sandbox.sandboxId, 'e2b-sandbox-port': '80' };
    assert.equal(await (await fetch(local.url, { headers })).text(), `${sandbox.sandboxId}\n`);
    await sandbox.kill();
  }

  const descriptors = `/proc/${local.pidOf('host-local-1')}/fd`;
  const held = () => readdirSync(descriptors).filter((fd) => readlinkSync(`${descriptors}/${fd}`).startsWith('net:'));
  const wired = () => execFileSync('ip', ['route'], { encoding: 'utf8' }).match(/^248\./gm);
  await until('only the spare slot and those of the standbys are left', () =>
    [held(), wired()].every((slots) => slots?.length === 1 + standbysIn(local.paths).length),
  );
});
