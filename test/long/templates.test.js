import assert from 'node:assert/strict';
import { execFileSync } from 'node:child_process';
import { mkdirSync, readdirSync, readFileSync, rmSync, symlinkSync, writeFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { after, before, test } from 'node:test';
import { Template, waitForPort } from 'e2b';
import { Connection } from '../../dist/client/connection.js';
import { build, RawBuild, smallFlags, stepsRun, templateCommand } from '../support/builds.js';
import { sh } from '../support/client.js';
import { busyboxLayer, file, folder, hardLink, Registry, symlink, tarOf, writeLayout } from '../support/images.js';
import { requireIsolation } from '../support/isolate.js';
import { Local } from '../support/local.js';
import { scratchFolder } from '../support/processes.js';
import { until } from '../support/wait.js';

requireIsolation();

const home = scratchFolder();
let local;
let registry;
let image;
let layout;

before(async () => {
  const lower = [
    ...busyboxLayer(),
    ...['data', 'data/replaced', 'run', 'run/service'].map((path) => folder(path)),
    file('data/removed'),
    file('data/replaced/old'),
    file('data/original', 'one inode'),
    hardLink('data/linked', 'data/original'),
    file('data/setuid', '', { mode: 0o4755, uid: 0, gid: 1000 }),
  ];
  const upper = [
    file('data/.wh.removed'),
    folder('data/replaced'),
    file('data/replaced/.wh..wh..opq'),
    file('data/replaced/new'),
  ];
  const config = { User: 'app', WorkingDir: '/srv/work', Env: ['PATH=/opt/tool/bin:/bin', 'FROM_IMAGE=a b=c'] };
  layout = writeLayout(join(home, 'images/app'), [lower, upper], config);
  writeLayout(join(home, 'images/arm'), [[file('x')]], {}, 'arm64');
  registry = await Registry.start(join(home, 'registry'));
  image = registry.push(layout, 'team/app:v1');
  local = await Local.start({ COPPICE_IMAGE_MAP: `docker.io/library/*=oci:${home}/images/*` });
});

after(async () => {
  await Promise.all([local?.destroy(), registry?.stop()]);
  rmSync(home, { recursive: true, force: true });
});

function writeTree(name, files) {
  for (const [path, content] of Object.entries(files)) {
    mkdirSync(dirname(join(home, name, path)), { recursive: true });
    writeFileSync(join(home, name, path), content);
  }
  return join(home, name);
}

async function inSandbox(template, command) {
  const sandbox = await local.create({}, template);
  try {
    return await sh(sandbox, command);
  } finally {
    await sandbox.kill();
  }
}

const fromApp = (options) => Template(options).fromImage('app');

test('the CLI builds a Dockerfile from a private registry, and rebuilds only what changed', async () => {
  const context = writeTree('docker', {
    Dockerfile: `FROM ${image}
      ARG FLAVOUR=plain
      ENV GREETING="hello $FLAVOUR" PRICE='$5' INTO=/into/
      RUN id -un > first
      COPY --chown=app --chmod=750 src/ code/
      COPY *.txt /notes/
      RUN cat code/main > second
      COPY a.txt $INTO`,
    '.dockerignore': '**/*.log',
    'src/main': 'one',
    'src/deep/.hidden': '',
    'src/deep/noise.log': '',
    'a.txt': '',
    'b $(x).txt': '',
  });
  const login = {
    COPPICE_REGISTRY_USERNAME: registry.login.username,
    COPPICE_REGISTRY_PASSWORD: registry.login.password,
  };
  const run = async () => {
    const { status, stdout, stderr } = await templateCommand(
      local,
      ['build', 'docker', context, '--build-arg', 'FLAVOUR=$x', ...smallFlags],
      login,
    );
    assert.deepEqual([status, stdout], [0, 'docker:default\n'], stderr);
    return stderr;
  };
  assert.deepEqual(stepsRun((await run()).split('\n')), ['1', '2', '3', '4', '5', '6', '7', 'finalize']);

  const sandbox = await local.create({}, 'docker');
  assert.equal(
    await sh(sandbox, 'cd /data; echo * replaced/* /run/s*'),
    'linked original replaced setuid replaced/new /run/service',
  );
  assert.equal(await sh(sandbox, '[ /data/linked -ef /data/original ] && stat -c %h /data/linked'), '2');
  assert.equal(
    await sh(sandbox, "stat -c '%a %u:%g' /data/setuid code/main /notes/a.txt"),
    '4755 0:1000\n750 1000:1000\n644 0:0',
  );
  assert.equal(
    await sh(sandbox, 'ls -A code/deep; ls /into/; ls /notes; cat first second'),
    '.hidden\na.txt\na.txt\nb $(x).txt\napp\none',
  );
  assert.equal(await sh(sandbox, 'echo "$GREETING|$PRICE|${FLAVOUR-unset}"'), 'hello $x|$5|unset');
  await sandbox.kill();

  const unchanged = await run();
  assert.deepEqual(stepsRun(unchanged.split('\n')), []);
  assert.match(unchanged, /^CACHED \[base\]/m);

  writeTree('docker', { 'src/main': 'two' });
  assert.deepEqual(stepsRun((await run()).split('\n')), ['4', '5', '6', '7', 'finalize']);
  assert.equal(await inSandbox('docker', 'cat second'), 'two');
});

test('credentials are checked even for a cached image, and are kept nowhere', async () => {
  const wrong = Template().fromImage(image, { username: 'builder', password: 'wrong-password' });
  await assert.rejects(build(local, wrong, 'private'), /Cannot pull .*(unauthorized|authentication)/);
  const { buildId, lines } = await build(
    local,
    Template().fromImage(image, registry.login).setEnvs({ TOKEN: 'hush-0815' }),
    'private',
  );
  const history = await local.withTemporal((client) => client.workflow.getHandle(`build-${buildId}`).fetchHistory());
  const payloads = [];
  JSON.stringify(history.events, function (key, value) {
    if (this[key] instanceof Uint8Array) payloads.push(Buffer.from(this[key]).toString());
    return this[key]?.toJSON && !(this[key] instanceof Uint8Array) ? { ...this[key] } : value;
  });
  assert.ok(payloads.join().includes(image), 'the history is readable');
  const everything = [...payloads, ...lines, local.logs()].join();
  const basic = Buffer.from(`builder:${registry.login.password}`).toString('base64');
  for (const secret of [registry.login.password, basic, 'wrong-password', 'hush-0815']) {
    assert.ok(!everything.includes(secret), secret);
  }
  assert.deepEqual(readdirSync(join(local.paths.run, 'logins')), []);
});

test("the image's USER, WORKDIR and ENV hold in steps, in the sandbox and in its forks", async () => {
  const probe = 'echo "$(id -un) $PWD $PATH $FROM_IMAGE"';
  const expected = 'app /srv/work /opt/tool/bin:/bin a b=c';
  const { lines } = await build(local, fromApp().runCmd(probe), 'defaults');
  assert.ok(lines.includes(expected), lines.join('\n'));
  const sandbox = await local.create({}, 'defaults');
  const [child] = await local.fork(sandbox);
  for (const each of [sandbox, child]) assert.equal(await sh(each, probe), expected);
  assert.equal(await sh(child, 'id -u; echo ~', { user: 'user' }), '1001\n/home/user');
  await local.killAll();
});

test("the SDK's steps, a start command, and a template of another size built on that one", async () => {
  const context = writeTree('sdk', { 'site/index.html': 'served', 'site/sub/page': '', 'one.conf': 'conf' });
  symlinkSync('/nowhere', join(context, 'site/dangling'));
  const template = fromApp({ fileContextPath: context })
    .setUser('web')
    .setWorkdir('/www')
    .copy('site/*', 'root')
    .copy('one.conf', '/tmp', { gzip: false })
    .copy('*.conf', '/etc/renamed', { user: 'root', mode: 0o600 })
    .setEnvs({ PATH: '/extra:$PATH', TEXT: '$(touch /tmp/ran) `id`' })
    .setStartCmd('echo start >> starts; sleep 1; exec httpd -f -p 8080 -h root', waitForPort(8080));
  await build(local, template, 'web');
  assert.equal(
    await inSandbox(
      'web',
      `wget -qO- 127.0.0.1:8080; echo; readlink root/dangling; ls /tmp; stat -c '%a %U' /tmp root/sub/page /etc/renamed; echo "$PATH $TEXT"`,
    ),
    'served\n/nowhere\none.conf\n1777 root\n644 web\n600 root\n/extra:/opt/tool/bin:/bin $(touch /tmp/ran) `id`',
  );

  await build(local, Template().fromTemplate('web').runCmd('! wget -qO- 127.0.0.1:8080'), 'bigger', { memoryMB: 384 });
  const [served, starts, memoryKb] = (
    await inSandbox('bigger', 'wget -qO- 127.0.0.1:8080; echo; wc -l < starts; grep MemTotal /proc/meminfo')
  ).split('\n');
  assert.deepEqual([served, starts], ['served', '2']);
  assert.ok(Number(/\d+/.exec(memoryKb)) > 300 << 10, memoryKb);
});

test('only an image that has no bash is given one', async () => {
  await build(local, Template().fromTemplate('base'), 'debian');
  const look = 'test -e /.coppice/bash && echo given || echo own';
  assert.deepEqual([await inSandbox('debian', look), await inSandbox('web', look)], ['own', 'given']);
});

test('a build carries on from its last step when the host worker is killed', async () => {
  let killed;
  const template = fromApp()
    .skipCache()
    .runCmd('echo 1 >> trail')
    .runCmd('echo 2 >> trail; echo midway; sleep 2')
    .runCmd('echo 3 >> trail');
  const onLine = (line) => line === 'midway' && (killed ??= local.killAndAwaitRestart('host-local-1'));
  const { lines } = await build(local, template, 'crash', { onLine });
  await killed;
  assert.deepEqual(stepsRun(lines), ['1', '2', '2', '3', 'finalize']);
  assert.equal(await inSandbox('crash', 'cat trail'), '1\n2\n3');
  await until('no VMM is left', () => local.vms().length === 0);
});

test('hostile layers and uploads write nothing outside their image', async () => {
  const outside = writeTree('outside', { victim: 'intact' });
  const up = '../'.repeat(9) + outside.slice(1);
  const attacks = [
    [file(`${up}/dots`), file(`${outside}/absolute`)],
    [symlink('door', outside), file('door/through'), file('door/victim', 'overwritten'), symlink('.coppice', outside)],
    [symlink('gate', up), file('gate/.wh.victim'), symlink('etc/hosts', `${outside}/victim`)],
  ];
  const hostile = writeLayout(join(home, 'hostile'), [busyboxLayer(), ...attacks]);
  // One boot is slow, so this also covers `docker save`'s format and the size of the disk.
  execFileSync('skopeo', ['copy', '--quiet', `oci:${hostile}`, `docker-archive:${hostile}.tar`]);
  const pulled = await templateCommand(local, ['pull', `${hostile}.tar`, '--free-disk-mb', '4096', ...smallFlags]);
  assert.equal(pulled.status, 0, pulled.stderr);
  const seen = (await inSandbox('hostile', `id -un; pwd; ls ${outside}; df -Pm /`)).split('\n');
  assert.deepEqual(seen.slice(0, 5), ['root', '/', 'absolute', 'dots', 'through']);
  assert.ok(Number(seen.at(-1).split(/ +/)[3]) >= 8192 + 4096, seen.at(-1));

  const linked = writeLayout(join(home, 'linked'), [
    [hardLink('stolen', `${up}/victim`), file('stolen', 'overwritten')],
  ]);
  assert.match((await templateCommand(local, ['pull', linked, ...smallFlags])).stderr, /Cannot unpack the image/);

  const archive = tarOf([...attacks.flat(), symlink('blobs', outside), symlink('index.json', `${outside}/victim`)]);
  for (const recipe of [
    { fromImageUpload: 'h' },
    { fromImage: 'app', steps: [{ type: 'COPY', args: ['.', '/'], filesHash: 'h' }] },
  ]) {
    const raw = await RawBuild.request(local, 'hostile-upload');
    await raw.upload('h', archive);
    assert.match(
      (await raw.run(recipe)).reason.message,
      /^(The upload is not an OCI or Docker archive|failed to copy)/,
    );
  }
  assert.deepEqual(readdirSync(outside), ['victim']);
  assert.equal(readFileSync(join(outside, 'victim'), 'utf8'), 'intact');
  assert.deepEqual(readdirSync(join(local.paths.scratch, 'builds')), []);
});

test('a failed build names its step and its cause', async () => {
  const failures = [
    [
      {
        steps: [
          { type: 'ENV', args: ['A', 'b'] },
          { type: 'RUN', args: ['echo oops >&2; exit 3'] },
        ],
      },
      '2',
      /^failed to run command 'echo oops >&2; exit 3': exit status 3\noops$/,
    ],
    [{ steps: [{ type: 'RUN', args: ['id', 'root123'] }] }, '1', /unauthenticated: invalid username: 'root123'/],
    [{ steps: [{ type: 'USER', args: ['a;b'] }] }, '1', /invalid username: 'a;b'/],
    [{ steps: [{ type: 'WORKDIR', args: ['/etc/passwd/x'] }] }, '1', /not a directory/],
    [{ steps: [{ type: 'COPY', args: ['x', '/x'], filesHash: 'cut' }] }, '1', /archive is damaged/],
    [{ startCmd: 'exit 7', readyCmd: 'false' }, 'finalize', /exit status 7/],
    [{ fromImage: 'arm' }, 'base', /linux\/arm64/],
    [{ fromImage: 'absent' }, 'base', /Cannot pull 'absent'/],
  ];
  for (const [recipe, step, message] of failures) {
    const raw = await RawBuild.request(local, 'failing');
    await raw.upload('cut', Buffer.of(0x1f, 0x8b, 8));
    const { status, reason } = await raw.run({ fromImage: 'app', ...recipe });
    assert.match(reason?.message ?? status, message);
    assert.deepEqual([status, reason.step], ['error', step]);
  }
  await assert.rejects(local.create({}, 'failing'), /does not exist/);
});

test('bad requests are refused before anything runs', async () => {
  const raw = await RawBuild.request(local, 'refused');
  const step = (type, ...args) => ({ steps: [{ type, args }] });
  for (const [recipe, status, message] of [
    ...[`oci:${layout}`, layout, '../images/app', 'app/../../x', '--help'].map((fromImage) => [
      { fromImage },
      400,
      /Invalid image name/,
    ]),
    [{ fromImage: 'app', fromTemplate: 'base' }, 400, /only one of/],
    [{ fromTemplate: 'absent' }, 404, /'absent' not found/],
    [
      { fromImage: 'app', fromImageRegistry: { type: 'aws', awsRegion: 'x' } },
      400,
      /not supported.*get-login-password/,
    ],
    [{ fromImage: 'app', fromImageRegistry: { type: 'azure' } }, 400, /fromImageRegistry.type/],
    [step('EXPOSE', '80'), 400, /steps.0.type/],
    [step('RUN', 'a\0b'), 400, /NUL/],
    [step('ENV', 'odd'), 400, /Step 1 \(ENV\) takes pairs/],
    [step('COPY', '../x', '/'), 400, /outside the build context/],
    [step('COPY', 'x', '/', '', 'u+s'), 400, /not octal/],
    [step('COPY', 'x', '/'), 400, /needs an upload/],
    [{ steps: Array(257).fill({ type: 'RUN', args: ['true'] }) }, 400, /256/],
  ]) {
    const answer = await raw.start(recipe);
    assert.match(answer.body?.message ?? 'accepted', message);
    assert.equal(answer.status, status);
  }
  assert.equal((await raw.status()).status, 'waiting');
  for (const body of [
    {},
    { name: 'a b' },
    { name: 'a', tags: [':x'] },
    { name: 'a', memoryMB: 1 },
    { name: 'a', maxCpuCount: 8 },
  ]) {
    assert.equal((await local.request('POST', '/v3/templates', body)).status, 400, JSON.stringify(body));
  }
  const { url } = await raw.link('mine');
  for (const forged of [url.replace('mine', 'other'), url.replace('expires=', 'expires=9'), url.split('?')[0]]) {
    assert.equal((await fetch(forged, { method: 'PUT', body: 'x' })).status, 403);
  }
});

test('tags, aliases, lists and long logs', async () => {
  const { options } = local;
  const first = await build(local, fromApp().runCmd('seq 250'), 'tagged:v1', { tags: ['stable'] });
  assert.deepEqual(
    first.lines.filter((line) => /^\d+$/.test(line)).map(Number),
    Array.from({ length: 250 }, (_, index) => index + 1),
  );
  const second = await build(local, fromApp(), 'tagged');
  await Template.assignTags('tagged', ['stable', 'next'], options);
  await Template.removeTags('tagged', ['next'], options);
  const tags = Object.fromEntries(
    (await Template.getTags('tagged', options)).map(({ tag, buildId }) => [tag, buildId]),
  );
  assert.deepEqual(tags, { v1: first.buildId, default: second.buildId, stable: second.buildId });
  await assert.rejects(Template.removeTags('tagged', ['default'], options), /400/);
  await assert.rejects(Template.assignTags('tagged', ['x:'], options), /400/);
  assert.deepEqual([await Template.exists('tagged', options), await Template.exists('absent', options)], [true, false]);
  assert.equal(await inSandbox(`tagged:${first.buildId}`, 'echo by id'), 'by id');

  const ids = async (query) =>
    (await local.call('GET', `/templates/tagged/builds?${query}`)).map(({ buildID }) => buildID);
  assert.deepEqual(
    [await ids('statuses=ready,error'), await ids('tags=v1'), await ids('limit=1')],
    [[second.buildId, first.buildId], [first.buildId], [second.buildId]],
  );
  assert.deepEqual(await local.call('PATCH', `/v2/templates/${first.templateId}`, { public: true }), {
    names: ['tagged'],
  });
  const info = await local.call('GET', '/v2/templates/tagged');
  assert.deepEqual(
    [info.public, info.buildCount, info.defaultBuild.buildID, info.memoryMB],
    [true, 2, second.buildId, 256],
  );
  assert.ok((await local.request('GET', '/v2/templates?limit=1')).headers.has('x-next-token'));

  assert.match((await templateCommand(local, ['list'])).stdout, /^tagged +v1,default,stable +ready +1 +256 /m);
  assert.equal((await templateCommand(local, ['rm', 'tagged:v1', 'tagged'])).status, 0);
  const again = await templateCommand(local, ['rm', 'tagged']);
  assert.deepEqual([again.status, again.stderr.split('\n')[0]], [1, "coppice: Template 'tagged' not found"]);
});

test('an unfinished build shows its tag, cannot be run, and stops when its template is deleted', async () => {
  const raw = await RawBuild.request(local, 'slow:v1');
  const recipe = { fromImage: 'app', steps: [{ type: 'RUN', args: ['echo asleep; sleep 600'] }] };
  assert.deepEqual(
    [
      (await raw.start(recipe)).status,
      (await raw.start(recipe)).status,
      (await raw.start({ fromImage: 'app' })).status,
    ],
    [202, 202, 409],
  );
  await until('the step runs', async () => (await raw.status()).logEntries.some(({ message }) => message === 'asleep'));
  assert.deepEqual(
    (await local.call('GET', '/templates/slow/tags')).map(({ buildID }) => buildID),
    [raw.buildID],
  );
  await assert.rejects(local.create({}, `slow:${raw.buildID}`), /does not exist/);
  await local.call('DELETE', '/templates/slow');
  await until('no VMM is left', () => local.vms().length === 0, 10_000);
  assert.equal(await Template.exists('slow', local.options), false);
});

test("an upload does not grow the API's memory", async () => {
  const raw = await RawBuild.request(local, 'large');
  const peakMb = () =>
    Number(/VmHWM:\s+(\d+)/.exec(readFileSync(`/proc/${local.pidOf('api')}/status`, 'utf8'))[1]) / 1024;
  const peakBefore = peakMb();
  await new Connection({ url: local.url, apiKey: 'unused' }).upload(
    'PUT',
    (await raw.link('big')).url,
    Array(256).fill(Buffer.alloc(1 << 20, 1)),
  );
  assert.equal((await raw.link('big')).present, true);
  assert.ok(peakMb() - peakBefore < 128, `the peak rose by ${peakMb() - peakBefore} MiB`);
});
