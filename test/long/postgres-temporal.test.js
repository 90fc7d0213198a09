/** A cluster as a lab would run it, and its backup. */
import assert from 'node:assert/strict';
import { existsSync, readFileSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import { after, before, describe, test } from 'node:test';
import { addToCounter, Client, startCounter } from '../support/client.js';
import { freePorts } from '../support/local.js';
import { startMinio } from '../support/minio.js';
import { makeCertificates, postgresPrograms, PostgresTemporal } from '../support/postgres-temporal.js';
import { Child, coppiceCommand, killEverythingIn, repository, runToEnd, scratchFolder } from '../support/processes.js';
import { allResults, rlClient } from '../support/rl.js';
import { S3 } from '../support/s3.js';
import { findingsOf, runSelfTest, startSite } from '../support/selftest.js';
import { temporalServerFolder } from '../support/temporal-release.js';
import { findMinio, findSeaweed } from '../support/tools.js';

const hasTools = existsSync(temporalServerFolder) && existsSync(postgresPrograms) && findSeaweed() && findMinio();
const apiKey = `e2b_${'2'.repeat(40)}`;
const task = { id: 'mark', instruction: 'Make it.', verify: 'test -e mark', solution: 'touch mark' };

describe('on PostgreSQL, with TLS', { skip: !hasTools && 'SKIPPED: its servers need micromamba.' }, () => {
  const temporal = new PostgresTemporal();
  const dataDir = scratchFolder();
  let store;
  let site;
  let settings;
  let client;
  let roles = [];

  async function startRoles() {
    roles = ['host', 'api', 'worker'].map(
      (role) => new Child([...coppiceCommand, role], { ...settings, ...store.variables }),
    );
    await Promise.all(roles.slice(1).map((role) => role.awaitOutput(/"(listening|polling)"/)));
    await roles[0].awaitOutput(/is ready/, 400_000);
  }

  before(async () => {
    await temporal.startEmptyDatabase();
    [store, site] = await Promise.all([S3.start(), startSite(), temporal.startServer()]);
    const port = await freePorts(4);
    const own = {
      COPPICE_PORT: port,
      COPPICE_DATA_DIR: dataDir,
      COPPICE_HOST_ID: 'only',
      COPPICE_DRAIN_SECONDS: '60',
      COPPICE_QUEUE_SECONDS: '2',
      COPPICE_BASE_MEMORY_MB: '256',
    };
    settings = {
      ...own,
      ...temporal.variables,
      ...site.variables,
      COPPICE_SECRET: 's'.repeat(32),
      COPPICE_API_KEY: apiKey,
    };
    client = new Client(`http://127.0.0.1:${port}`, apiKey);
    await startRoles();
  });
  after(async () => {
    await Promise.all(roles.map((role) => role.kill()));
    await killEverythingIn(dataDir);
    await Promise.all([temporal.destroy(), store?.stop()]);
    rmSync(dataDir, { recursive: true });
  });

  test('it has 512 shards, passes the self-test, and lists sandboxes by their metadata', async (t) => {
    assert.equal(await temporal.sh('psql -At temporal -c "select count(*) from shards"'), '512');
    const report = await runSelfTest(client.variables, site);
    t.diagnostic(JSON.stringify(report.latencies));
    assert.deepEqual([findingsOf(report, 'failed'), findingsOf(report, 'skipped').length], [[], 1]);

    const wanted = await client.create({ metadata: { kind: 'wanted' } });
    await client.create({ metadata: { kind: 'other' } });
    for (const order of ['asc', 'desc']) {
      const listed = await client.call('GET', `/v2/sandboxes?metadata=kind%3Dwanted&order=${order}`);
      assert.deepEqual(
        listed.map(({ sandboxID }) => sandboxID),
        [wanted.sandboxId],
      );
    }
    await client.killAll();
  });

  test('a worker with the wrong certificates, or none, exits with the cause', async () => {
    const stranger = makeCertificates(temporal.folder, 'stranger');
    const mistakes = [
      { COPPICE_TEMPORAL_CA_FILE: stranger.ca },
      { COPPICE_TEMPORAL_CERT_FILE: stranger.cert, COPPICE_TEMPORAL_KEY_FILE: stranger.key },
      { COPPICE_TEMPORAL_CERT_FILE: '' },
    ];
    for (const mistake of mistakes) {
      const variables = { ...settings, ...store.variables, ...mistake };
      const { status, stderr } = await runToEnd([...coppiceCommand, 'worker'], variables, { timeout: 90_000 });
      assert.deepEqual([status, /Temporal at \S+ .*refuse.*certificate/i.test(stderr)], [1, true], stderr.slice(-1500));
    }
  });

  test("the manual's backup comes back whole, in a new database, another store and an empty host", async () => {
    const coppice = rlClient(client);
    const sandbox = await client.create();
    const pid = await startCounter(sandbox);
    await addToCounter(sandbox, pid, 41);
    await sandbox.createSnapshot({ name: 'saved' });
    const episode = await coppice.reset(task);
    await episode.step('touch mark');
    const rollout = await coppice.startRollout({
      tasks: [task],
      policy: { type: 'oracle' },
      groupSize: 3,
      concurrency: 1,
    });
    await rollout.pause();

    assert.equal((await roles[0].kill('SIGTERM')).status, 0);
    await Promise.all([...roles, temporal.server].map((child) => child.kill()));
    const manual = readFileSync(join(repository, 'docs/backups.md'), 'utf8');
    const [backUp, restore] = [...manual.matchAll(/```sh\n([^]*?)```/g)].map(([, script]) => script);
    const runWithStore = (script) => {
      const { COPPICE_S3_ENDPOINT: endpoint, AWS_ACCESS_KEY_ID: id, AWS_SECRET_ACCESS_KEY: key } = store.variables;
      const remote = { TYPE: 's3', PROVIDER: 'Other', ENDPOINT: endpoint, ACCESS_KEY_ID: id, SECRET_ACCESS_KEY: key };
      const variables = Object.entries(remote).map(([name, value]) => [`RCLONE_CONFIG_STORE_${name}`, value]);
      return temporal.sh(script.replaceAll('bucket/prefix', 'coppice/test'), Object.fromEntries(variables));
    };
    await runWithStore(backUp);

    await killEverythingIn(dataDir);
    rmSync(dataDir, { recursive: true });
    await store.stop();
    store = await startMinio();
    await temporal.startEmptyDatabase();
    await runWithStore(restore);
    await temporal.startServer();
    await startRoles();
    await client.call('DELETE', '/coppice/v1/hosts/only/drain');

    assert.equal(await addToCounter(await client.connect(sandbox.sandboxId), pid, 1), 42);
    assert.equal((await client.record(sandbox)).recoveryCount, 0);
    assert.equal(await addToCounter(await client.create({}, 'saved'), pid, 0), 41);
    assert.equal((await episode.grade()).reward, 1);
    await rollout.resume();
    assert.deepEqual(
      (await allResults(rollout)).map(({ reward }) => reward),
      [1, 1, 1],
    );
  });
});
