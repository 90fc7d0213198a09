import assert from 'node:assert/strict';
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { after, afterEach, before, describe, test } from 'node:test';
import { addToCounter, startCounter } from '../support/client.js';
import { Fleet, hubAddress } from '../support/fleet.js';
import { Child, coppiceCommand, runToEnd } from '../support/processes.js';
import { findingsOf, requireAllPassed, runSelfTest, selfTestCommand, startSite } from '../support/selftest.js';
import { findSeaweed, withoutSeaweed } from '../support/tools.js';
import { timeScale, until } from '../support/wait.js';

/** The busy guest then has 80 MiB, which is still more than is copied in place. */
const small = { COPPICE_BASE_MEMORY_MB: '256', COPPICE_IN_PLACE_MB: '64' };

describe('coppice selftest', { skip: !findSeaweed() && withoutSeaweed }, () => {
  let fleet;
  let site;
  before(async () => {
    site = await startSite(hubAddress);
    const lease = timeScale === 1 ? {} : { COPPICE_LEASE_SECONDS: '3' };
    fleet = await Fleet.start({ COPPICE_GC_GRACE_SECONDS: '0', ...small, ...lease, ...site.variables });
    await Promise.all([fleet.addMachine(), fleet.addMachine()]);
  });
  afterEach(() => {
    fleet.s3.unconditional = undefined;
    return fleet.killAll();
  });
  after(() => fleet?.destroy());

  const listed = async () => (await fleet.call('GET', '/v2/sandboxes')).map(({ sandboxID }) => sandboxID);
  const storedKeys = async () =>
    (await fleet.catalog.store.page('', undefined, Infinity))
      .map(({ key }) => key)
      .filter((key) => !/^(hosts|indexes)\//.test(key));

  test('passes, leaves nothing behind, and does not disturb a sandbox that runs', async (t) => {
    const bystander = await fleet.create();
    const pid = await startCounter(bystander);
    await addToCounter(bystander, pid, 7);
    const [recordBefore, keysBefore] = await Promise.all([fleet.record(bystander), storedKeys()]);

    const out = join(fleet.folder, 'selftest.json');
    const command = selfTestCommand(site, '--expect-hosts', '2', '--rounds', '2', '--out', out);
    const { status, stdout, stderr } = await runToEnd(command, { ...fleet.settings, ...fleet.variables });
    t.diagnostic(`\n${stdout}`);
    const json = readFileSync(out, 'utf8');
    const report = JSON.parse(json);
    requireAllPassed({ status, ...report });
    for (const { hostId } of fleet.machines) {
      assert.deepEqual(
        report.findings.filter(({ where }) => where === hostId).map(({ check }) => check),
        ['store', 'Temporal', 'create', 'pause, resume, fork', 'network rules', 'fork a busy guest', 'move'],
      );
      assert.match(
        stdout,
        new RegExp(`^resume +${hostId} +\\d+ +\\d+ +50 +(met|missed)\\nfork +${hostId} .* 100 `, 'm'),
      );
    }
    for (const name of ['COPPICE_SECRET', 'COPPICE_API_KEY', 'AWS_SECRET_ACCESS_KEY']) {
      assert.ok(!(json + stdout + stderr).includes(fleet.settings[name]), name);
    }

    assert.deepEqual(await listed(), [bystander.sandboxId]);
    assert.deepEqual([await fleet.record(bystander), await addToCounter(bystander, pid, 0)], [recordBefore, 7]);
    await until('a collection leaves the store as it was', async () => {
      await fleet.collectGarbage();
      return assert.deepEqual(await storedKeys(), keysBefore) ?? true;
    });
    await bystander.kill();
    for (const machine of fleet.machines) {
      await until('the host has only cache', async () => assert.deepEqual(await machine.leftovers(), []) ?? true);
    }
  });

  test('kills its sandboxes when it is interrupted', async () => {
    const running = new Child(selfTestCommand(site), fleet.variables);
    await until('it has a sandbox', async () => (await listed()).length > 0);
    const { status, stdout } = await running.kill('SIGINT');
    assert.match(stdout, /FAILED +self-test +here +It was interrupted/);
    assert.equal(status, 1);
    await until('none is left', async () => (await listed()).length === 0, 5000);
  });

  test('names a store that ignores conditions, which no role starts on either', async () => {
    fleet.s3.unconditional = '/probes/';
    const report = await runSelfTest({ ...fleet.settings, ...fleet.variables }, site);
    const fault = 'The object store ignores If-None-Match, and Coppice needs conditional writes';
    assert.deepEqual(
      [report.status, findingsOf(report, 'failed')],
      [1, [`store, here: ${fault}`, `store, api: ${fault}`, 'fleet, api: No sandbox was tried']],
    );
    for (const role of [['api', '--port', fleet.port + 50], ['worker']]) {
      const { status, stderr } = await runToEnd([...coppiceCommand, ...role], fleet.settings);
      assert.deepEqual([status, stderr.includes(fault)], [1, true], stderr);
    }
  });

  test('names a host that cannot reach the store, and a host that is missing', async () => {
    const [sound, cutOff] = fleet.machines;
    await cutOff.blockPort(new URL(fleet.settings.COPPICE_S3_ENDPOINT).port);
    const report = await runSelfTest(fleet.variables, site, '--expect-hosts', '3', '--rounds', '1');
    const [missing, unreachable, ...others] = findingsOf(report, 'failed');
    assert.match(missing, /^fleet, api: Only 2 hosts joined/);
    assert.match(unreachable, /^store, host-2: The object store failed \(bucket coppice\): .*ECONNREFUSED/);
    assert.deepEqual([report.status, others], [1, []]);
    assert.ok(findingsOf(report, 'passed').some((line) => line.startsWith(`fork a busy guest, ${sound.hostId}`)));
  });

  test("only an administrator's sandbox may name its host, and only one that takes sandboxes", async () => {
    const createOn = (client, hostId) =>
      client.request('POST', '/v2/sandboxes', { templateID: 'base', metadata: { 'coppice.selfTestOn': hostId } });
    assert.equal((await createOn(await fleet.addTeam('others'), 'host-1')).status, 403);
    assert.equal((await createOn(fleet, 'no/such')).status, 404);
    const { sandboxID: sandboxId } = (await createOn(fleet, 'host-1')).body;
    await until('it is missed', async () => (await fleet.hostStates())['host-2'] === 'silent');
    const moved = await fleet.request('POST', '/coppice/v1/hosts/host-2/sandboxes', { sandboxId });
    assert.deepEqual([moved.status, moved.body.message], [409, 'Host host-2 is silent']);
    assert.equal((await fleet.record({ sandboxId })).epoch, 1);
    await fleet.catalog.fleet.decide('host-1', { draining: true });
    assert.equal((await createOn(fleet, 'host-1')).body.message, 'Host host-1 is draining');
  });
});
