/** The whole comparison takes hours under emulation: `TEST_DOCKERFILES=100 npm test -- <this file> --test-timeout=21600000`. */
import assert from 'node:assert/strict';
import { rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { after, before, test } from 'node:test';
import { Connection } from '../../dist/client/connection.js';
import { build } from '../../dist/client/templates/build.js';
import { planDockerfile } from '../../dist/client/templates/plan.js';
import { quoted } from '../../dist/domain/shell-words.js';
import { sh } from '../support/client.js';
import { buildArguments, generateDockerfiles, writeBaseImage, writeContext } from '../support/dockerfile-generator.js';
import { Local } from '../support/local.js';
import { scratchFolder } from '../support/processes.js';
import { seed } from '../support/property.js';
import { RealDocker, writeDockerImage } from '../support/real-docker.js';

const wanted = Number(process.env.TEST_DOCKERFILES ?? 5);
const home = scratchFolder();
const context = join(home, 'context');
let local;
let docker;

before(async () => {
  writeContext(context);
  const base = writeBaseImage(join(home, 'generated'));
  local = await Local.start({
    COPPICE_IMAGE_MAP: `generated=oci:${base} ${await writeDockerImage(home)}`,
    COPPICE_BUILD_MEMORY_MB: '256',
  });
  docker = await RealDocker.start(local);
  await docker.load(base, 'generated:latest');
  await docker.putFolder(context, '/context');
});

after(async () => {
  await local?.destroy();
  rmSync(home, { recursive: true, force: true });
});

/** A runtime's own files say where a container runs, so only their names are compared. */
const listFiles = `export PATH=/bin
  find / -xdev \\( -path /proc -o -path /sys -o -path /dev -o -path /bin \\) -prune -o -print | sort | while read -r path; do
    case $path in /etc/hosts | /etc/hostname | /etc/resolv.conf | /.dockerenv) echo "$path" ;; *) printf '%s\\0' "$path" >&3 ;; esac
  done 3> /dev/shm/paths
  busybox xargs -0 stat -c '%N %F %a %u:%g' < /dev/shm/paths
  find / -xdev -type f ! -path '/bin/*' ! -path '/etc/host*' ! -path /etc/resolv.conf | sort | busybox xargs -I{} busybox grep -H '' {} || true`;
const showSelf = 'id; pwd -P; env -u SHLVL | sort | sed "s/^HOSTNAME=.*/HOSTNAME/"';
const failed = 'The build failed';

async function byQuickBuilder(text) {
  const file = join(home, 'Dockerfile');
  writeFileSync(file, text);
  try {
    const plan = await planDockerfile(context, { guest: 'container', file, buildArguments, builder: 'quick' });
    const api = new Connection({ url: local.url, apiKey: local.options.apiKey });
    await build(api, 'generated', plan, { cpus: 1, memoryMb: 128, cache: true });
  } catch (error) {
    if (/needs BuildKit|does not take/.test(error.message)) return undefined;
    assert.match(error.message, /^failed to /);
    return failed;
  }
  const sandbox = await local.create({}, 'generated');
  const seen = await Promise.all([sh(sandbox, showSelf), sh(sandbox, listFiles, { user: '0', cwd: '/' })]);
  await sandbox.kill();
  return seen.join('\n');
}

async function byDocker(text) {
  await docker.put('/Dockerfile', text);
  const flags = Object.entries(buildArguments).map((pair) => `--build-arg ${quoted(pair.join('='))}`);
  const run = (script, more = '') => `docker run --rm --network=host ${more} built /bin/bash -l -c ${quoted(script)}`;
  return docker.sh(`docker build -q --network=host ${flags.join(' ')} -f /Dockerfile -t built /context &> /build.log ||
    { echo ${failed}; exit; }; ${run(showSelf)} && ${run(listFiles, '--user 0 --workdir /')}`);
}

test(`${wanted} generated Dockerfiles give the files, owners, modes, variables, user and folder of Docker`, async (t) => {
  const counts = { built: 0, 'failed in both': 0, 'left to BuildKit': 0 };
  const different = [];
  // Each side has a processor, so Docker judges one Dockerfile while the next is built here.
  let judging;
  let same = 0;
  for (const text of generateDockerfiles(seed, 3 * wanted + 10)) {
    if (counts.built === wanted) break;
    const ours = await byQuickBuilder(text);
    counts[ours === undefined ? 'left to BuildKit' : ours === failed ? 'failed in both' : 'built']++;
    if (ours === undefined) continue;
    await judging;
    judging = byDocker(text).then(async (theirs) => {
      if (ours === theirs) return console.log(`Same as Docker: ${++same}`);
      const only = (a, b) => a.split('\n').filter((line) => !b.split('\n').includes(line));
      different.push({ text, ours: only(ours, theirs), theirs: only(theirs, ours) });
      console.error(different.at(-1), await docker.sh('tail /build.log'));
    });
  }
  await judging;
  t.diagnostic(`seed ${seed}: ${JSON.stringify(counts)}`);
  assert.deepEqual([different, counts.built], [[], wanted]);
});

test('a folder that a step makes has the owner that Docker gives it', async () => {
  const [leftToBuildKit, ...texts] = [
    'WORKDIR /shared/in',
    'USER web\nWORKDIR /shared/in',
    'WORKDIR /srv/gone/too\nRUN rm -r /srv/gone\nUSER 1000\nRUN touch mine',
  ].map((lines) => `FROM generated\n${lines}\n`);
  assert.equal(await byQuickBuilder(leftToBuildKit), undefined);
  for (const text of texts) {
    const [ours, theirs] = await Promise.all([byQuickBuilder(text), byDocker(text)]);
    assert.equal(ours, theirs);
    assert.notEqual(ours, failed);
  }
});

test("a task's guest has the devices, mounts and limits of a container", async () => {
  const text = 'FROM generated\n';
  await Promise.all([byQuickBuilder(text), byDocker(text)]);
  const script = 'ls -A / /dev /run /etc; stat -f -c "%n %b" /dev/shm; ulimit -n -s -l; umask; cat /etc/passwd';
  const sandbox = await local.create({}, 'generated');
  assert.equal(
    await sh(sandbox, script),
    await docker.sh(`docker run --rm --network=host built /bin/bash -c ${quoted(script)}`),
  );
});
