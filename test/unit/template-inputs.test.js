import assert from 'node:assert/strict';
import { mkdirSync, rmSync, symlinkSync, utimesSync, writeFileSync } from 'node:fs';
import { dirname, join, normalize } from 'node:path';
import { pipeline } from 'node:stream/promises';
import { test } from 'node:test';
import { list } from 'tar';
import { BuildContext } from '../../dist/client/templates/archives.js';
import { imagesOf } from '../../dist/client/templates/images.js';
import { readDockerfile, withBuiltInSyntax } from '../../dist/client/templates/instructions.js';
import { NotQuick, readQuickBuild } from '../../dist/client/templates/quick.js';
import { expand } from '../../dist/domain/templates/expand.js';
import { fullNameOf, ImageMap, parseImageName } from '../../dist/domain/templates/image-name.js';
import { Site } from '../../dist/host/network/site.js';
import { Lines, printable } from '../../dist/host/templates/log.js';
import { scratchFolder } from '../support/processes.js';

const digest = `sha256:${'a'.repeat(64)}`;

test('image names are read as Docker reads them', () => {
  for (const [given, full] of [
    ['ubuntu', 'docker.io/library/ubuntu:latest'],
    ['index.docker.io/team/app:1.0', 'docker.io/team/app:1.0'],
    ['localhost:5000/app', 'localhost:5000/app:latest'],
    [`ghcr.io/a/b:v1@${digest}`, `ghcr.io/a/b@${digest}`],
  ]) {
    assert.equal(fullNameOf(parseImageName(given)), full);
  }
  for (const bad of ['', 'Ubuntu', 'oci:/etc', '/etc', '../x', 'a/../b', 'a//b', 'a b', '-a', 'a:', 'a@sha256:1']) {
    assert.throws(() => parseImageName(bad), /Invalid image name/, bad);
  }
});

test('the first rule of the image map that matches wins', () => {
  const map = new ImageMap(`e2bdev/base=template:base, ubuntu:22.04=oci:/srv/u:22
    docker.io/*=http://mirror:5000/hub/* quay.io/*=mirror.example/quay/*`);
  const where = (name) => {
    const { name: template, reference, image, isPlainHttp, isMapped } = map.locate(name);
    return template ?? reference ?? [fullNameOf(image), isPlainHttp, isMapped];
  };
  assert.equal(where('docker.io/e2bdev/base:v2'), 'base');
  assert.equal(where('ubuntu:22.04'), 'oci:/srv/u:22');
  assert.deepEqual(where('ubuntu'), ['mirror:5000/hub/library/ubuntu:latest', true, true]);
  assert.deepEqual(where(`quay.io/a@${digest}`), [`mirror.example/quay/a@${digest}`, false, true]);
  assert.deepEqual(where('127.0.0.1.example/a'), ['127.0.0.1.example/a:latest', false, false]);
  for (const bad of ['ubuntu', 'a=oci:relative/path', 'a*b=c', '=x']) {
    assert.throws(() => new ImageMap(bad), /COPPICE_IMAGE_MAP/, bad);
  }
});

test('variables expand, and nothing else does', () => {
  const variables = { A: '$B', B: 'b', EMPTY: '' };
  const text = '$A ${B}c $NO ${EMPTY:-${B}} ${EMPTY-x} ${B:+y} \\$B $(id) `id` $constructor $';
  assert.equal(expand(text, variables), '$B bc  b  y $B $(id) `id`  $');
  assert.throws(() => expand('$A'.repeat(100), { A: 'x'.repeat(1000) }), /at most 65536/);
});

const readQuick = (text, given = {}) => readQuickBuild(readDockerfile(text), given);

test('a plain Dockerfile becomes steps', () => {
  const { steps, runSettings } = readQuick(
    `ARG TAG=1
FROM --platform=linux/amd64 app:$TAG AS only
ARG TAG
ARG TARGETARCH
ENV A="x  y" B='$z' \\
  # a comment
  D="$A"b
env OLD some  words
RUN echo "cout <<x" && \\
    true
RUN ["echo", "it's"]
COPY --chown=app ["a b", "c", "/to/$TAG/"]
EXPOSE 80
VOLUME /a /b
ENTRYPOINT ["serve"]
CMD serve 80`,
    { TAG: '2' },
  );
  assert.deepEqual(runSettings, { volumes: ['/a', '/b'], entrypoint: ['serve'], cmd: ['/bin/sh', '-c', 'serve 80'] });
  assert.deepEqual(steps, [
    { type: 'ARG', args: ['TAG', '2'] },
    { type: 'ARG', args: ['TARGETARCH', 'amd64'] },
    { type: 'ENV', args: ['A', 'x  y', 'B', '\\$z', 'D', '${A}b'] },
    { type: 'ENV', args: ['OLD', 'some  words'] },
    { type: 'RUN', args: ['/bin/sh', '-c', 'echo "cout <<x" &&     true'] },
    { type: 'RUN', args: ['echo', "it's"] },
    { type: 'COPY', args: ['/to/${TAG}/', 'app', ''], sources: ['a b', 'c'] },
  ]);
});

test('a here-document may have a space before its name, and a shift or quoted text keeps its own', () => {
  const kept = "FROM a\nRUN echo $(( 1 << 3 )) 'x \\\n << END'\n";
  const { content, instructions } = readDockerfile(`${kept}RUN cat > f \\\n  << 'END'\nfrom flask << END\nEND\n`);
  assert.equal(content, `${kept}RUN cat > f \\\n  <<'END'\nfrom flask << END\nEND\n`);
  assert.deepEqual(
    instructions.map(({ hasHereDocument }) => hasHereDocument),
    [false, false, true],
  );
});

test('all else is left to BuildKit, with its line', () => {
  for (const line of [
    'FROM b',
    'COPY --from=b x y',
    'COPY --link x y',
    'COPY $X y',
    'COPY ../x y',
    'RUN --mount=type=cache,target=/x true',
    'RUN <<END\ntrue\nEND',
    'RUN cat << END\nEND',
    'VOLUME $X',
    'ADD x /',
    'SHELL ["sh"]',
    'ONBUILD RUN true',
    'ENV A="open',
    'ENV A=a\\ b',
    'ENV A="v${B%.*}"',
    'MISSPELT x',
  ]) {
    const isLeft = (error) => error instanceof NotQuick && error.message.startsWith('line 2, ');
    assert.throws(() => readQuick(`FROM a\n${line}\n`), isLeft, line);
  }
  assert.throws(() => readQuick('FROM a', { HTTPS_proxy: 'http://p' }), NotQuick);
  assert.throws(() => readQuick('# escape=`\nFROM a'), NotQuick);
});

test('only the images that the last stage needs are brought, and no frontend is', () => {
  const text = `# syntax=docker/dockerfile:1.7
ARG TAG=1
FROM unused
FROM tool:\${TAG}-$BUILDOS AS Tools
RUN <<END
FROM in-a-document
END
FROM app AS middle
COPY --from=tools /a /a
FROM middle
RUN --mount=type=bind,from=mounted,target=/m true
COPY --from=copied:2 /b /b`;
  const dockerfile = readDockerfile(text);
  assert.deepEqual(imagesOf(dockerfile, { TAG: '3' }), {
    first: 'app',
    all: ['app', 'tool:3-linux', 'mounted', 'copied:2'],
  });
  assert.equal(withBuiltInSyntax(dockerfile), text.replace(/^.*/, '#'));
});

test('a COPY packs what Docker would, and its hash ignores times', async (t) => {
  const home = scratchFolder();
  t.after(() => rmSync(home, { recursive: true }));
  const files = { '.dockerignore': 'skip\n!skip/kept', 'skip/gone': '', 'skip/kept': '', 'd/@e': '', 'f.txt': '1' };
  for (const [path, content] of Object.entries(files)) {
    mkdirSync(dirname(join(home, path)), { recursive: true });
    writeFileSync(join(home, path), content);
  }
  mkdirSync(join(home, 'empty'));
  symlinkSync('..', join(home, 'out'));
  const pack = (...sources) => new BuildContext(home).pack(sources);
  const namesIn = async ({ open }) => {
    const names = [];
    await pipeline(open(), list({ onReadEntry: ({ path }) => names.push(normalize(path).replace(/\/$/, '')) }));
    return names.join(' ');
  };
  const contentOf = async (...sources) => {
    const { paths, archive } = await pack(...sources);
    return [paths.join(' '), await namesIn(archive)];
  };
  const everything = '. .dockerignore d d/@e empty f.txt out skip skip/kept';
  assert.deepEqual(await contentOf('.'), ['.', everything]);
  assert.equal(await namesIn(await new BuildContext(home).packAll()), everything);
  assert.deepEqual(await contentOf('d', '*.txt'), ['d f.txt', 'd d/@e f.txt']);
  assert.deepEqual(await contentOf('./d/@e'), ['d/@e', 'd/@e']);
  for (const sources of [['skip/gone'], ['none*'], ['out'], ['out/x'], ['d', 'd/@e']]) {
    await assert.rejects(pack(...sources), NotQuick);
  }

  const hashOf = async () => (await pack('f.txt')).archive.hash;
  const hash = await hashOf();
  utimesSync(join(home, 'f.txt'), 1, 1);
  assert.equal(await hashOf(), hash);
  writeFileSync(join(home, 'f.txt'), '2');
  assert.notEqual(await hashOf(), hash);

  writeFileSync(join(home, 'Dockerfile.dockerignore'), '\ufeff*ignore\r\nout\r\nd*\r\nempty', 'utf16le');
  assert.deepEqual(await contentOf('.'), ['.', '. f.txt skip skip/gone skip/kept']);
});

test("the site's settings become variables, and a bad file of authorities is named", () => {
  assert.deepEqual(new Site({}).variables, {});
  const { variables } = new Site({
    guestProxy: 'http://p:1',
    guestNoProxy: ['.lab'],
    guestPipIndex: 'http://m:2/simple',
  });
  assert.deepEqual(
    [variables.HTTPS_PROXY, variables.no_proxy, variables.UV_DEFAULT_INDEX, variables.PIP_TRUSTED_HOST],
    ['http://p:1', 'localhost,127.0.0.1,::1,sandbox,.lab', 'http://m:2/simple', 'm:2'],
  );
  assert.throws(() => new Site({ guestCaFile: '/etc/passwd' }), /COPPICE_GUEST_CA_FILE: .* holds no certificate/);
  assert.throws(() => new Site({ guestCaFile: '/nowhere' }), /COPPICE_GUEST_CA_FILE: ENOENT/);
});

test("a guest's output becomes bounded, printable lines", () => {
  const lines = new Lines();
  const bytes = Buffer.from('é\r\nb');
  assert.deepEqual([lines.take(bytes.subarray(0, 1)), lines.take(bytes.subarray(1))], [[], ['é']]);
  for (let count = 0; count < 100; count++) lines.take(Buffer.alloc(1000, 'x'));
  assert.equal(lines.take()[0].length, 2000);
  assert.equal(printable('\x1b[31mred\x1b[0m\x07\tend'), 'red\tend');
});
