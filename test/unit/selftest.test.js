/** The self-test's checks can fail. Their scripts run on this machine, in place of a guest. */
import assert from 'node:assert/strict';
import { once } from 'node:events';
import { openSync, readFileSync, rmSync, writeSync } from 'node:fs';
import { createServer } from 'node:http';
import { join } from 'node:path';
import { test } from 'node:test';
import { BusyGuest } from '../../dist/cli/selftest/busy-guest.js';
import { networkCheck, tryNetworkRules } from '../../dist/cli/selftest/network.js';
import { Report } from '../../dist/cli/selftest/report.js';
import { runToEnd, scratchFolder, signalIfAlive } from '../support/processes.js';

const trialIn = (cwd) => ({
  sandboxId: 'here',
  async run(script, ...args) {
    const { status, stdout, stderr } = await runToEnd(['bash', '-c', script, 'bash', ...args], {}, { cwd });
    if (status !== 0) throw new Error(stderr);
    return stdout.trim();
  },
  call() {},
});

test("the busy guest shows a changed byte, another's memory, and its own death", async (t) => {
  const folder = scratchFolder();
  const guest = await BusyGuest.start(trialIn(folder), 200);
  const pid = Number(readFileSync(join(folder, 'busy.pid'), 'utf8'));
  t.after(() => {
    signalIfAlive(pid);
    rmSync(folder, { recursive: true });
  });
  const sharingChild = guest.copyIn(guest.trial);
  await sharingChild.verify('child');
  await assert.rejects(guest.verify(), /has the memory of 'child', not 'source'/);

  const ranges = [...readFileSync(`/proc/${pid}/maps`, 'utf8').matchAll(/^(\w+)-(\w+) rw/gm)];
  const [start] = ranges
    .map(([, ...ends]) => ends.map((end) => parseInt(end, 16)))
    .find(([from, to]) => to - from >= 200 << 20);
  // In two places, since the program may be just about to rewrite one.
  const memory = openSync(`/proc/${pid}/mem`, 'r+');
  for (const offset of [50 << 20, 150 << 20]) writeSync(memory, Buffer.alloc(2), 0, 2, start + offset + 100);
  await assert.rejects(guest.verify(), /wrong memory, in [12] block/);

  signalIfAlive(pid);
  await assert.rejects(guest.verify(), /The busy program has died/);
});

test('rules that block nothing fail, and so does a host that alone does not reach the site', async (t) => {
  const server = createServer((_request, response) => response.end()).listen(0, '127.0.0.1');
  await once(server, 'listening');
  t.after(() => server.close());
  const report = new Report();
  const tryOn = (hostId, site) =>
    report.attempt(networkCheck, hostId, () =>
      tryNetworkRules(trialIn('/'), new URL(site), new URL('http://127.0.0.1:1'), 1),
    );
  await tryOn('open', `http://localhost:${server.address().port}`);
  await tryOn('cut-off', 'http://127.0.0.1:1');
  const results = () => report.findings.map(({ result }) => result);
  report.failSkipsIfAnyPassed(networkCheck, '');
  assert.deepEqual(results(), ['failed', 'skipped']);
  assert.match(report.findings[0].detail, /denyOut does not block localhost/);

  report.add({ check: networkCheck, where: 'sound', result: 'passed', detail: '' });
  report.failSkipsIfAnyPassed(networkCheck, '');
  assert.deepEqual(results(), ['failed', 'failed', 'passed']);
});
