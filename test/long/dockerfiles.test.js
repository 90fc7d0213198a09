/** What a Dockerfile means, on both builders, and what a task's guest then is. */
import assert from 'node:assert/strict';
import { execFileSync } from 'node:child_process';
import { once } from 'node:events';
import { readFileSync, rmSync } from 'node:fs';
import { createServer } from 'node:https';
import { join } from 'node:path';
import { after, before, test } from 'node:test';
import { Connection } from '../../dist/client/connection.js';
import { build } from '../../dist/client/templates/build.js';
import { planDockerfile } from '../../dist/client/templates/plan.js';
import { smallFlags, templateCommand } from '../support/builds.js';
import { sh } from '../support/client.js';
import { writeBaseImage } from '../support/dockerfile-generator.js';
import { outsideAddress } from '../support/emulated-host.js';
import { file, Registry, tarOf } from '../support/images.js';
import { requireIsolation } from '../support/isolate.js';
import { Local } from '../support/local.js';
import { scratchFolder } from '../support/processes.js';
import { writeDockerImage } from '../support/real-docker.js';
import { allResults, byTask, rlClient } from '../support/rl.js';
import { scoring, writeSet } from '../support/task-sets.js';

requireIsolation();

const home = scratchFolder();
const [certificate, key] = ['certificate.pem', 'key.pem'].map((name) => join(home, name));
const mirror = `${outsideAddress}:8443`;
let local;
let coppice;
let registry;
let privateImage;

/** Has a private authority of its own. */
async function startMirror() {
  const request = `req -x509 -newkey rsa:2048 -nodes -subj /CN=mirror -addext subjectAltName=IP:${outsideAddress}`;
  execFileSync('openssl', [...request.split(' '), '-keyout', key, '-out', certificate], { stdio: 'pipe' });
  execFileSync('ip', ['address', 'add', outsideAddress, 'dev', 'lo']);
  const tls = { key: readFileSync(key), cert: readFileSync(certificate) };
  const server = createServer(tls, ({ url }, response) => response.end(`mirrored ${url}\n`));
  await once(server.listen(8443, outsideAddress).unref(), 'listening');
}

before(async () => {
  await startMirror();
  const plain = writeBaseImage(join(home, 'images/plain'));
  const entry = 'echo "$FROM_TASK $PWD $*" > /out/started; exec "$@"';
  writeBaseImage(join(home, 'images/served'), { Entrypoint: ['sh', '-c', entry, 'sh'], Cmd: ['unused'] });
  writeBaseImage(join(home, 'images/onbuild'), { OnBuild: ['RUN touch /out/triggered'] });
  registry = await Registry.start(join(home, 'registry'));
  privateImage = registry.push(plain, 'team/plain:v1');
  local = await Local.start({
    COPPICE_IMAGE_MAP: `${await writeDockerImage(home)} docker.io/library/*=oci:${home}/images/*`,
    COPPICE_BUILD_MEMORY_MB: '512',
    COPPICE_NETWORK_ALLOW: mirror,
    COPPICE_GUEST_CA_FILE: certificate,
    COPPICE_GUEST_PIP_INDEX: `https://${mirror}/simple`,
  });
  coppice = rlClient(local);
});

after(async () => {
  await Promise.all([local?.destroy(), registry?.stop()]);
  rmSync(home, { recursive: true, force: true });
});

const dockerfile = (...lines) => ({ 'environment/Dockerfile': `${lines.join('\n')}\n` });
const taskOf = (name, files) => join(writeSet(join(home, 'tasks'), { [name]: files }), name);

/** Builds a task, and gives what `command` prints in it, and the build's log. */
async function inTask(name, files, command, options) {
  const log = [];
  const [task] = await coppice.addTasks(taskOf(name, files), { ...options, onLine: (line) => log.push(line) });
  const episode = await coppice.reset(task);
  const { output } = await episode.step(command);
  await episode.close();
  return { output, log: log.join('\n') };
}

test("RUN is Docker's, on Debian", async () => {
  const files = dockerfile(
    'FROM docker',
    'RUN echo "a\\nb" > /f',
    'RUN useradd -u 1000 app',
    'RUN sleep 700 &',
    'RUN echo "cout <<x" >> /f',
    'RUN cat /proc/[0-9]*/comm | grep -c sleep >> /f || true',
  );
  const { output } = await inTask('debian', files, 'cat /f; id -un 1000; id user; ls -A /home', { builder: 'quick' });
  assert.equal(output, "a\nb\ncout <<x\n0\napp\nid: 'user': no such user\n");
});

test('BuildKit builds stages, here-documents, SHELL, mounts, ADD and every expansion, with the site', async () => {
  const files = {
    ...dockerfile(
      '# syntax=docker/dockerfile:1',
      'FROM plain AS plain',
      "RUN sh << 'END'",
      'echo one > /out/made',
      'echo "$PIP_INDEX_URL" >> /out/made',
      `busybox grep -c '${readFileSync(certificate, 'utf8').split('\n')[1]}' "$SSL_CERT_FILE" >> /out/made`,
      'END',
      'FROM docker.io/library/plain',
      'SHELL ["/bin/bash", "-c"]',
      'ARG NAME=notes.txt',
      'ENV STEM=${NAME%.txt}',
      'COPY --from=plain --chown=app /out/made /out/',
      'RUN --mount=source=given,target=/given --mount=type=cache,target=/cache echo {1..3} $(< /given) > /out/shell',
      'ADD packed.tar /out/',
      'USER app',
      'WORKDIR /out',
    ),
    'environment/given': 'mounted',
    'environment/packed.tar': tarOf([file('added', 'unpacked\n')]),
  };
  const command = 'cat made shell added; stat -c %U made; echo $STEM $(id -un) $PWD; ls -d /given /cache 2> /dev/null';
  const { output } = await inTask('rich', files, command);
  assert.equal(output, `one\nhttps://${mirror}/simple\n1\n1 2 3 mounted\nunpacked\napp\nnotes app /out\n`);
});

test("an image's ONBUILD sends a plain Dockerfile to BuildKit, unless the quick builder is forced", async () => {
  const files = dockerfile('FROM onbuild', 'RUN touch /out/own');
  await assert.rejects(inTask('forced', files, 'true', { builder: 'quick' }), /needs BuildKit.*ONBUILD|ONBUILD/);
  assert.equal((await inTask('triggered', files, 'ls /out')).output, 'own\ntriggered\n');
});

test('BuildKit takes a private image with its login, and a failure names its line', async () => {
  const context = join(taskOf('private', dockerfile(`FROM ${privateImage}`, 'RUN echo oops; exit 3')), 'environment');
  const buildWith = (password) =>
    templateCommand(local, ['build', 'private', context, '--builder', 'buildkit', ...smallFlags], {
      COPPICE_REGISTRY_USERNAME: registry.login.username,
      COPPICE_REGISTRY_PASSWORD: password,
    });
  assert.match((await buildWith('wrong')).stderr, /Cannot pull .*(unauthorized|authentication)/);
  const { status, stderr } = await buildWith(registry.login.password);
  assert.equal(status, 1);
  assert.match(stderr, /oops[^]*Dockerfile:2[^]*exit code: 3/);
});

test('BuildKit builds on a template, and its result is a sandbox as any other', async () => {
  const launch = ['--start-cmd', 'echo started >> /tmp/log', '--ready-cmd', 'set -e; test -s /tmp/log; exit 0'];
  const parent = join(taskOf('parent', dockerfile('FROM plain')), 'environment');
  const pulled = await templateCommand(local, ['build', 'parent', parent, ...launch, ...smallFlags]);
  assert.equal(pulled.status, 0, pulled.stderr);
  const lines = ['FROM replaced', 'COPY <<END /out/note', '$FROM_IMAGE', 'END'];
  const context = join(taskOf('child', dockerfile(...lines)), 'environment');
  const { status, stderr } = await templateCommand(local, [
    'build',
    'child',
    context,
    '--from',
    'template:parent',
    ...smallFlags,
  ]);
  assert.equal(status, 0, stderr);
  assert.equal(
    await sh(await local.create({}, 'child'), 'cat /out/note /tmp/log; id -un', { user: 'user' }),
    'a b\nstarted\nstarted\nuser',
  );
  await local.killAll();
});

for (const [builder, last] of [
  ['quick', 'RUN'],
  ['BuildKit', 'SHELL ["/bin/sh", "-c"]\nRUN'],
]) {
  test(`tasks that begin with the same steps run them once, with the ${builder} builder`, async () => {
    const shared = ['FROM plain', `RUN cat /proc/sys/kernel/random/uuid > /out/${builder}`];
    const seen = await Promise.all(
      ['a', 'b'].map((name) =>
        inTask(builder + name, dockerfile(...shared, `${last} echo ${name} > /own`), 'cat /own /out/*'),
      ),
    );
    const [first, second] = seen.map(({ output }) => output);
    assert.match(first, /^a\n[\w-]{36}\n$/);
    assert.equal(second, `b${first.slice(1)}`);
  });
}

test("an image's ENTRYPOINT runs as under Harbor, and one that ends fails its task", async () => {
  const toml = (more) => `[environment]\nmemory_mb = 256\nenv = { FROM_TASK = "set" }\n${more}`;
  const started = scoring('[ "$(cat /out/started)" = "set /srv sh -c sleep infinity" ]');
  const set = writeSet(join(home, 'entrypoints'), {
    inherited: { ...dockerfile('FROM served', 'WORKDIR /srv'), 'task.toml': toml(''), 'tests/test.sh': started },
    ending: { ...dockerfile('FROM served', 'ENTRYPOINT ["echo", "giving up"]'), 'task.toml': toml('') },
  });
  const tasks = await coppice.addTasks(set);
  const results = await allResults(await coppice.startRollout({ tasks, policy: { type: 'noop' }, attempts: 1 }));
  assert.deepEqual(
    byTask(results, ({ reward }) => reward),
    { inherited: 1, ending: null },
  );
  assert.match(byTask(results, ({ error }) => error).ending, /ENTRYPOINT has ended.*giving up/);
});

test("an image's HEALTHCHECK is awaited, its volumes exist, and an empty ENTRYPOINT clears its base's", async () => {
  const late = 'ENTRYPOINT ["sh", "-c", "sleep 12; touch /data/up; exec \\"$@\\"", "sh"]';
  const files = dockerfile('FROM plain', 'VOLUME /data', late, 'HEALTHCHECK CMD test -e /data/up');
  assert.equal((await inTask('healthy', files, 'ls /data')).output, 'up\n');
  const cleared = dockerfile('FROM served', 'VOLUME ["/run/data"]', 'ENTRYPOINT [""]');
  assert.equal((await inTask('cleared', cleared, 'ls -A /out /run/data')).output, '/out:\n\n/run/data:\n');
});

test("a task's guest is still a container after a fresh boot", async () => {
  const context = join(taskOf('rebooted', dockerfile('FROM plain', 'RUN mkdir -p /run/kept')), 'environment');
  const api = new Connection({ url: local.url, apiKey: local.options.apiKey });
  const plan = await planDockerfile(context, { guest: 'container' });
  await build(api, 'rebooted', plan, { cpus: 1, memoryMb: 256, cache: true });
  const sandbox = await local.create({}, 'rebooted');
  await sandbox.pause();
  // An emulated boot can outlast the call, and the next one then waits for it.
  await local.request('POST', `/v2/sandboxes/${sandbox.sandboxId}/connect`, { memory: false });
  assert.equal(await sh(await local.connect(sandbox.sandboxId), 'ls /run; ulimit -n'), 'kept\n1048576');
  await local.killAll();
});

test("the site's authority and mirror reach builds, tasks and plain sandboxes", async () => {
  const fetchIndex = `python3 -c 'import sys, urllib.request as r; print(r.urlopen(sys.argv[1]).read().decode(), end="")' $PIP_INDEX_URL`;
  const files = dockerfile('FROM localhost/coppice/base', 'USER root', `RUN ${fetchIndex} > /built`);
  const { output } = await inTask('mirrored', files, `cat /built; ${fetchIndex}`);
  assert.equal(output, 'mirrored /simple\n'.repeat(2));
  assert.equal(await sh(await local.create(), `sudo ${fetchIndex}`), 'mirrored /simple');
});
