/** One machine, from nothing to `npm start`, and then to the systemd units. */
import assert from 'node:assert/strict';
import { after, before, describe, test } from 'node:test';
import { Child } from '../support/processes.js';
import { findSeaweed } from '../support/tools.js';
import { until } from '../support/wait.js';
import { forkExampleEnd, inTools, Machine, site, user } from './machine.js';

const allowSite = `COPPICE_NETWORK_ALLOW=${site.address}:${site.port}`;
const setUpMs = 30 * 60_000;

let machine;
before(async () => (machine = await Machine.start(24)));
after(() => machine?.destroy());

test('`npm start` sets up all that it needs on Debian 13, for a user with sudo, on Node 24', async (t) => {
  t.diagnostic(await machine.asUser('. /etc/os-release; echo "$PRETTY_NAME, Node $(node --version), as $(id -un)"'));
  assert.equal(await machine.asRoot('command -v g++ make curl qemu-system-x86_64 temporal || true'), '');
  // In a group of its own, which is what a terminal's Ctrl-C is sent to.
  const start = `export ${allowSite}; exec setsid --wait sh -c 'echo $$ > ../group; exec npm start'`;
  const server = new Child(machine.commandLine(user, start));
  await server.awaitOutput(/Ctrl-C pauses/, setUpMs);
  await machine.unplug();
  await machine.serveSite();

  const withServer = (script) => machine.asUser(`eval "$(npx coppice env)"; ${script}`);
  assert.match(await withServer('npx tsx examples/fork-tree.ts'), forkExampleEnd);
  t.diagnostic(`\n${await withServer(`npx coppice selftest --site ${site.url}`)}`);
  await withServer('npx coppice doctor');

  await withServer('npx coppice sandbox create');
  await machine.asRoot(`kill -INT -- -$(cat /home/${user}/group)`);
  const { stderr } = await server.closed;
  assert.match(stderr, /Pausing 1 sandbox/);
  assert.equal(await machine.asRoot('find . -user root -print -quit'), '', 'root owns nothing in the checkout');
});

describe('the systemd units', () => {
  const settings = `COPPICE_TEMPORAL_ADDRESS=machine:7233
COPPICE_STORE=s3://coppice/data
COPPICE_S3_ENDPOINT=http://127.0.0.1:8333
COPPICE_S3_CREATE_BUCKET=true
COPPICE_SECRET=${'s'.repeat(32)}
COPPICE_API_KEY=e2b_${'1'.repeat(40)}
AWS_ACCESS_KEY_ID=coppice
AWS_SECRET_ACCESS_KEY=only-for-this-test
${allowSite}
`;
  const bucket = `[Unit]
Before=coppice-api.service coppice-worker.service coppice-host.service
[Service]
EnvironmentFile=/etc/coppice/coppice.env
StateDirectory=bucket
ExecStart=${inTools(findSeaweed())} server -dir=/var/lib/bucket -ip=127.0.0.1 -s3 -volume.max=0 \\
  -master.volumeSizeLimitMB=1024 -master.telemetry=false
[Install]
WantedBy=multi-user.target
`;
  const units = 'coppice-temporal coppice-api coppice-worker coppice-host';
  const withCluster = (script) => machine.asRoot(`set -a; . /etc/coppice/coppice.env; ${script}`);
  const hostStarts = async () =>
    Number(await machine.asRoot('journalctl -u coppice-host | grep -c "is ready" || true'));

  async function awaitHost(starts) {
    await until('the host is ready', async () => (await hostStarts()) >= starts, 600_000).catch(async (cause) => {
      throw new Error(await machine.asRoot('journalctl -u "coppice-*" -n 40'), { cause });
    });
    await until('it takes sandboxes', async () => /machine +ready/.test(await withCluster('coppice hosts')));
  }

  /** Gives a way to ask the sandbox for what only its memory has. */
  async function startSandbox() {
    const id = await withCluster('coppice sandbox create');
    await withCluster(`coppice sandbox exec ${id} 'echo kept > /dev/shm/note'`);
    return () => withCluster(`coppice sandbox exec ${id} cat /dev/shm/note`);
  }

  before(async () => {
    await machine.unplug();
    await machine.plugIn();
    await machine.asUser('npm pack && sudo -E npm install --global --prefix /usr/local ./coppice-*.tgz');
    // The guests' files would only be made a second time.
    await machine.asRoot(`cp -a /home/${user}/.cache/coppice /var/cache/coppice
      cp /var/cache/coppice/temporal-conda/bin/temporal /usr/local/bin
      cp infra/systemd/*.service /etc/systemd/system; install -d -m 700 /etc/coppice; mkdir -p /var/log/journal`);
    await machine.unplug();
    machine.write('/etc/coppice/coppice.env', settings);
    machine.write('/etc/systemd/system/bucket.service', bucket);
    await machine.asRoot(`systemctl daemon-reload; systemctl enable --now bucket ${units}`);
    await awaitHost(1);
  });

  test('pass the fork example and the self-test', async (t) => {
    assert.match(await withCluster('eval "$(coppice env)"; npx tsx examples/fork-tree.ts'), forkExampleEnd);
    t.diagnostic(`\n${await withCluster(`coppice selftest --site ${site.url}`)}`);
  });

  test('keep a sandbox running when each of them is killed', async () => {
    const readNote = await startSandbox();
    await machine.asRoot(`systemctl kill --kill-whom=main --signal=KILL ${units}`);
    await awaitHost(2);
    assert.equal(await readNote(), 'kept');
  });

  test('keep a sandbox and its memory through a reboot', async () => {
    const readNote = await startSandbox();
    const starts = await hostStarts();
    await machine.reboot();
    await awaitHost(starts + 1);
    assert.equal(await readNote(), 'kept');
  });
});
