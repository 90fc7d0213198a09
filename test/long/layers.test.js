/** Images that share layers, and templates whose memory no host can restore. `npm run test:firecracker` runs this too. */
import assert from 'node:assert/strict';
import { randomBytes } from 'node:crypto';
import { mkdirSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { after, before, test } from 'node:test';
import { Template } from 'e2b';
import { readConfig } from '../../dist/domain/process/config.js';
import { build } from '../support/builds.js';
import { sh } from '../support/client.js';
import { busyboxLayer, file, folder, hardLink, symlink, writeLayout } from '../support/images.js';
import { diskBytesOf } from '../support/layered-images.js';
import { rlClient } from '../support/rl.js';
import { startLosableHosts } from '../support/two-hosts.js';
import { timeScale, until } from '../support/wait.js';

/** Emulated hosts see the cache, and not the temporary folder. */
const home = join(readConfig(process.env).cacheDir, `test-layers-${process.pid}`);
const sharedMb = 24;
let cluster;
let firstHost;

before(async () => {
  mkdirSync(home, { recursive: true });
  const lower = [
    ...busyboxLayer(),
    ...['data', 'data/replaced', 'run', 'run/service'].map((path) => folder(path)),
    ...['data/removed', 'data/replaced/old'].map((path) => file(path)),
    file('data/original', 'one inode'),
    symlink('link', '/data'),
    symlink('escape', home),
  ];
  const middle = [file('data/large', randomBytes(sharedMb << 20))];
  for (const name of ['a', 'b']) {
    const top = [
      folder('.', { mode: 0o700 }),
      file('data/.wh.removed'),
      folder('data/replaced'),
      file('data/replaced/.wh..wh..opq'),
      file('data/replaced/new'),
      hardLink('data/linked', 'data/original'),
      file('link/through', name, { mode: 0o4755, uid: 1000, gid: 1000 }),
      file('escape/outside', name),
    ];
    writeLayout(join(home, name), [lower, middle, top]);
  }
  cluster = await startLosableHosts({
    COPPICE_IMAGE_MAP: `docker.io/library/*=oci:${home}/*`,
    COPPICE_BUILD_MEMORY_MB: '256',
  });
  firstHost = await cluster.addMachine();
});
after(async () => {
  await cluster?.destroy();
  rmSync(home, { recursive: true, force: true });
});

const describeFiles =
  'cat /data/through; echo; ls /data /data/replaced; stat -c "%h %a %u" /data/original /data/through; stat -c %a /; wc -c < /data/large';
const filesOf = (name) =>
  `${name} /data: large linked original replaced through /data/replaced: new 2 644 0 1 4755 1000 755 ${sharedMb << 20}`;
const wordsOf = (text) => text.trim().split(/\s+/).join(' ');
const started = (image) =>
  Template().fromImage(image).setStartCmd('echo started >> /tmp/starts; sleep 1d', 'test -e /tmp/starts');

test('an image is built layer by layer, and no layer writes outside its disk', async () => {
  const { lines } = await build(cluster, started('a'), 'a');
  assert.equal(lines.filter((line) => /^Layer \d of 3/.test(line)).length, 3, lines.join('\n'));
  const sandbox = await cluster.create({}, 'a');
  assert.equal(wordsOf(await sh(sandbox, describeFiles)), filesOf('a'));
  assert.equal(await sh(sandbox, `cat ${home}/outside`), 'a');
  assert.throws(() => readFileSync(join(home, 'outside')), { code: 'ENOENT' });
  await sandbox.kill();
});

test('another host builds an image with the same first layers, fetches none of them, and stores only its own', async () => {
  const { catalog } = cluster;
  const [shared] = (await catalog.templates.resolve('a')).build.snapshot.layerIds;
  await until('its host says that it has them', async () =>
    (await catalog.fleet.reports.get(firstHost.hostId)).cache.layerIds.includes(shared),
  );
  await until(
    'its layers are uploaded',
    async () => (await catalog.fleet.reports.get(firstHost.hostId)).snapshotsNotDurable === 0,
  );
  await catalog.fleet.decide(firstHost.hostId, { draining: true });
  await firstHost.powerOff({ wipe: true });
  await cluster.addMachine();

  const blobOf = (digest) => join(home, 'b/blobs', digest.replace(':', '/'));
  const [{ digest }] = JSON.parse(readFileSync(join(home, 'b/index.json'))).manifests;
  for (const layer of JSON.parse(readFileSync(blobOf(digest))).layers.slice(0, 2)) rmSync(blobOf(layer.digest));
  const { lines } = await build(cluster, Template().fromImage('b'), 'b');
  assert.ok(lines.includes("CACHED 2 of the image's 3 layer(s)"), lines.join('\n'));
  const sandbox = await cluster.create({}, 'b');
  assert.equal(wordsOf(await sh(sandbox, describeFiles)), filesOf('b'));
  await sandbox.kill();
  const addedMb = ((await diskBytesOf(catalog, ['a', 'b'])) - (await diskBytesOf(catalog, ['a']))) / 2 ** 20;
  assert.ok(addedMb < sharedMb / 3, `${addedMb} MiB`);
});

/** As if the hosts had been given another VMM since. */
function strand(name) {
  const { templates } = cluster.catalog;
  const stranded = (build) => ({
    ...build,
    machine: { ...build.machine, platform: { ...build.machine.platform, vmmVersion: '0.1' } },
  });
  return templates
    .find(name)
    .then((template) =>
      templates.records.put(template.templateId, { ...template, builds: template.builds.map(stranded) }),
    );
}

test('a template that no host can restore is booted again, once, and its start command runs once', async () => {
  await strand('a');
  for (let round = 0; round < 2; round++) {
    const sandbox = await until('it has been booted', () => cluster.create({}, 'a'), 180_000);
    assert.equal(
      wordsOf(await sh(sandbox, `${describeFiles}; cat /tmp/starts; ls -d /run/service`)),
      `${filesOf('a')} started /run/service`,
    );
    await sandbox.kill();
  }
  const [{ boots }] = (await cluster.catalog.templates.find('a')).builds;
  assert.equal(boots.length, 1);

  const { lines } = await build(cluster, Template().fromTemplate('a').runCmd('test -e /data/through'), 'on-a');
  assert.match(lines.join('\n'), /Boot with 1 vCPU/);
});

test("so is a task's, for an episode", async () => {
  const task = join(home, 'task');
  for (const [path, text] of Object.entries({
    'task.toml': `[environment]\ndocker_image = "a"\nmemory_mb = 256\n`,
    'instruction.md': 'Look.',
    'tests/test.sh': 'grep -q a /data/through && test -e /.dockerenv && echo 1 > /logs/verifier/reward.txt',
  })) {
    mkdirSync(dirname(join(task, path)), { recursive: true });
    writeFileSync(join(task, path), text);
  }
  const coppice = rlClient(cluster);
  const [added] = await coppice.addTasks(task, { timeoutMultiplier: 2 * timeScale });
  const { environment } = await cluster.catalog.rl.tasks.get(added.taskId);
  await strand(environment.template);
  const episode = await coppice.reset(added);
  assert.equal(wordsOf((await episode.step(describeFiles)).output), filesOf('a'));
  assert.equal((await episode.grade()).reward, 1);
  assert.equal((await cluster.catalog.templates.find(environment.template)).builds[0].boots.length, 1);
  await episode.close();
});
