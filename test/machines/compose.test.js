/** Debian 13's Docker builds the image, and runs the Compose file as docs/deployment.md says. */
import assert from 'node:assert/strict';
import { execFileSync } from 'node:child_process';
import { copyFileSync, mkdirSync, readFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { after, before, test } from 'node:test';
import { readConfig } from '../../dist/domain/process/config.js';
import { findFirecracker } from '../../dist/host/vmm/choose.js';
import { pinnedFirecracker } from '../../dist/host/vmm/firecracker.js';
import { findTemporal } from '../../dist/infra/setup/programs.js';
import { repository } from '../support/processes.js';
import { standInLayout } from '../support/stand-in-images.js';
import { composeServices, temporalServerFolder, temporalUiFolder } from '../support/temporal-release.js';
import { findSeaweed } from '../support/tools.js';
import { sleep, until } from '../support/wait.js';
import { debianArchive } from './debian.js';
import { forkExampleEnd, inTools, Machine, site } from './machine.js';

const read = (path) => readFileSync(join(repository, path), 'utf8');
const config = readConfig(process.env);

let machine;
const compose = (script) => machine.asRoot(`cd infra/compose; ${script}`);
const coppice = (words) => compose(`docker compose exec -T api coppice ${words}`);

function copyInto(folder, ...files) {
  mkdirSync(join(machine.root, folder), { recursive: true });
  for (const file of files) copyFileSync(file, join(machine.root, folder, file.split('/').at(-1)));
  return folder;
}

async function makeStandIns() {
  const firecracker = findFirecracker(config);
  copyInto('/srv/firecracker');
  if (firecracker) {
    copyInto(`/srv/firecracker/firecracker-${pinnedFirecracker}`, firecracker, join(dirname(firecracker), 'jailer'));
  }
  const contexts = {
    nodejs: '/tools/node-22',
    authorities: '/usr/local/share/ca-certificates',
    firecracker: '/srv/firecracker',
    server: inTools(temporalServerFolder),
    ui: inTools(temporalUiFolder),
    cli: copyInto('/srv/cli', findTemporal(config)),
    seaweed: copyInto('/srv/seaweed', findSeaweed()),
  };
  const flags = Object.entries(contexts).map(([name, path]) => `--build-context ${name}=${path}`);
  await machine.asRoot(`docker import ${inTools(debianArchive('bookworm'))} debian:stand-in`);
  const images = ['temporal', 'temporal-schema', 'temporal-ui', 's3'].map((name) => [
    name,
    composeServices[name].image,
  ]);
  for (const [target, image] of [['node', /^FROM (\S+)/m.exec(read('infra/Dockerfile'))[1]], ...images]) {
    await machine.asRoot(
      `docker build ${flags.join(' ')} --target ${target} -t ${image} - < test/machines/stand-ins.Dockerfile`,
    );
  }
  const archive = `docker-archive:${machine.root}/srv/postgres.tar:${composeServices.postgres.image}`;
  execFileSync('skopeo', ['copy', '--quiet', `oci:${standInLayout('postgres')}`, archive]);
  await machine.asRoot('docker load < /srv/postgres.tar');
}

async function awaitCluster() {
  const isReady = async () => {
    const healthy = await compose('docker compose ps --format "{{.Health}}" | grep -cx healthy');
    const logs = await compose('docker compose logs host-1 host-2');
    return healthy === '5' && ['host-1', 'host-2'].every((name) => logs.includes(`Host ${name} is ready`));
  };
  for (const deadline = Date.now() + 900_000; !(await isReady().catch(() => false)); await sleep(3000)) {
    assert.ok(Date.now() < deadline, await compose('docker compose ps --all; docker compose logs --tail 12'));
  }
}

before(async () => {
  machine = await Machine.start(22);
  await machine.asRoot(`export DEBIAN_FRONTEND=noninteractive; apt-get update -qq
    apt-get install -qq --no-install-recommends docker.io docker-cli docker-buildx docker-compose iptables openssl`);
  await until('Docker answers', () => machine.asRoot('docker info'));
  await makeStandIns();
});
after(() => machine?.destroy());

test("the manual's commands build the image and start a cluster", async (t) => {
  const [, commands] = /## Compose\n[^]*?```sh\n([^]*?)```/.exec(read('docs/deployment.md'));
  await machine.asRoot(commands);
  await awaitCluster();
  await machine.unplug();
  t.diagnostic(await compose('docker --version; docker compose version; docker image ls coppice'));
  assert.equal(
    await compose('docker compose exec -T host-1 sh -c "firecracker --version | head -1"'),
    `Firecracker v${pinnedFirecracker}`,
  );
  assert.match(await compose('docker compose exec -T api node --version'), /^v22\./);
});

test("it passes the fork example and the self-test, and Temporal's UI has its workflows", async (t) => {
  const variables =
    'E2B_API_URL=http://127.0.0.1:8400 E2B_SANDBOX_URL=http://127.0.0.1:8400 E2B_API_KEY=$COPPICE_API_KEY';
  assert.match(
    await compose(`. ./.env; cd /outside; ${variables} node --import tsx examples/fork-tree.ts`),
    forkExampleEnd,
  );
  await machine.serveSite();
  const table = await coppice(`selftest --expect-hosts 2 --site ${site.url}`);
  t.diagnostic(`\n${table}`);
  assert.match(table, / 0 failed, 0 skipped/);
  const workflows = 'http://127.0.0.1:8402/api/v1/namespaces/default/workflows';
  assert.match(
    await machine.asRoot(`node -e 'fetch("${workflows}").then((it) => it.text()).then(console.log)'`),
    /"sandbox-/,
  );
});

test('a sandbox keeps its memory through `down` and `up`', async () => {
  const id = await coppice('sandbox create');
  await coppice(`sandbox exec ${id} 'echo kept > /dev/shm/note'`);
  await compose('docker compose down && docker compose up -d');
  await awaitCluster();
  assert.equal(await coppice(`sandbox exec ${id} cat /dev/shm/note`), 'kept');
});
