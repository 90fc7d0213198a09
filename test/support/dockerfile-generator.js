/** Seeded Dockerfiles in the quick builder's subset, with the image and the build context that they need. */
import { chmodSync, mkdirSync, symlinkSync, writeFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import fc from 'fast-check';
import { readStaticProgram } from '../../dist/host/templates/tools.js';
import { file, folder, symlink, writeLayout } from './images.js';

const applets = 'sh cat chmod chown echo env find id ln ls md5sum mkdir pwd readlink rm sleep sort stat touch tr sed';

export const writeBaseImage = (path, config = {}) =>
  writeLayout(
    path,
    [
      [
        ...['bin', 'etc', 'usr', 'usr/lib', 'home', 'run', 'srv', 'srv/tree'].map((name) => folder(name)),
        ...['tmp', 'out'].map((name) => folder(name, { mode: 0o1777 })),
        folder('root', { mode: 0o700 }),
        folder('home/app', { uid: 1000, gid: 1100 }),
        folder('srv/tree/sub', { uid: 1001, gid: 1001, mode: 0o770 }),
        folder('shared', { gid: 1200, mode: 0o2775 }),
        file('srv/one.txt', 'from the image', { uid: 1000, mode: 0o600 }),
        symlink('lib', 'usr/lib'),
        file('bin/busybox', readStaticProgram('busybox'), { mode: 0o755 }),
        file('bin/bash', readStaticProgram('bash-static'), { mode: 0o755 }),
        ...applets.split(' ').map((name) => symlink(`bin/${name}`, 'busybox')),
        file(
          'etc/passwd',
          'root:x:0:0::/root:/bin/sh\napp:x:1000:1100::/home/app:/bin/sh\nweb:x:1001:1001::/srv:/bin/sh\n',
        ),
        file('etc/group', 'root:x:0:\napp:x:1100:\nweb:x:1001:\nstaff:x:1200:app,web\n'),
      ],
    ],
    { Env: ['PATH=/bin', 'FROM_IMAGE=a b', 'EMPTY='], ...config },
  );

export function writeContext(home) {
  const files = {
    'one.txt': 0o644,
    'two.txt': 0o600,
    'run.sh': 0o755,
    'with space': 0o664,
    '-dash': 0o644,
    'tree/top': 0o640,
    'tree/.hidden': 0o644,
    'tree/noise.log': 0o644,
    'tree/sub/deep': 0o444,
    'other/sub/é': 0o666,
  };
  for (const [path, mode] of Object.entries(files)) {
    mkdirSync(dirname(join(home, path)), { recursive: true });
    writeFileSync(join(home, path), `${path}\n`);
    chmodSync(join(home, path), mode);
  }
  mkdirSync(join(home, 'tree/empty'), 0o700);
  chmodSync(join(home, 'tree'), 0o750);
  chmodSync(join(home, 'other/sub'), 0o711);
  symlinkSync('../nowhere', join(home, 'other/link'));
  writeFileSync(join(home, '.dockerignore'), '**/*.log\n');
}

export const buildArguments = { GIVEN: "it's $A" };

const one = fc.constantFrom;
const text = (...parts) =>
  fc.tuple(...parts.map((part) => (typeof part === 'string' ? fc.constant(part) : part))).map((all) => all.join(''));
const several = (part, between, maxLength) =>
  fc.array(part, { minLength: 1, maxLength }).map((all) => all.join(between));

const name = one('A', 'B', 'C');
const known = one('A', 'B', 'C', 'X', 'GIVEN', 'GLOBAL', 'FROM_IMAGE', 'EMPTY', 'HOME', 'PATH', 'TARGETARCH');
const reference = fc.oneof(text('$', known, '.'), text('${', known, '}'), text('${', known, one(':-d', ':+p/q'), '}'));
const piece = fc.oneof(
  one('x', 'é', '1=2', '#', '~', '*', '(y);', '""', "'$A \"'", '"it\'s  so"', '`id`'),
  reference,
  text('"<', reference, ' >"'),
);
const value = several(piece, '', 3);
const account = one('app', 'web', 'root', '1000', '4242', 'app:staff', '1001:7', '0', '${NOBODY:-web}');
const place = one('/srv', '/srv/tree', '/new/er', 'rel', 'rel/ative', '/lib', '/shared/in', '/', '~', '/v${EMPTY:-0}');

const script = one(
  'echo "a\\nb" \'c\\td\'',
  'echo "cout <<x" {1..3} $0 $$ $#',
  'env | sort',
  'id; pwd; umask',
  'echo "$A|$X|$GIVEN|$GLOBAL|$HOME|${USER-unset}"',
  'sleep 700 & echo left',
  'ls -A /dev/shm /run /tmp; touch /dev/shm/gone /tmp/kept-$(id -u)',
  'cat; echo $?; [ -t 1 ] || echo pipe',
  'cat /proc/self/status | sed -n "/^Cap[BE]/p"',
  'echo one \\\n  # a comment\n\n  two',
  'mkdir -p made && echo x > made/f && chmod 4750 made/f && ln -s made/f linked',
  'rm -rf /srv/* /home/app rel',
);
const sources = one(
  'one.txt',
  'run.sh',
  'tree',
  'tree/',
  './tree/sub',
  'other',
  '*.txt',
  't*',
  '.',
  '/two.txt',
  'tree/*',
);

const instruction = (at) =>
  fc.oneof(
    text(one('ENV', 'env'), ' ', several(text(name, '=', value), ' \\\n  ', 3)),
    text('ENV ', name, ' ', several(value, '  ', 2)),
    one('ARG GIVEN', 'ARG GIVEN=unused', 'ARG GLOBAL', 'ARG TARGETARCH', 'ARG X', 'ENV PATH="/opt/bin:$PATH"'),
    text('ARG X=', value),
    text('WORKDIR ', place, one('', '/')),
    text('USER ', account),
    { weight: 2, arbitrary: text(one('RUN', 'run'), ' { ', script, `; } > /out/${at} 2>&1 || true`) },
    one(`RUN ["touch", "/out/$A ${at}"]`, 'EXPOSE 80', 'LABEL a=b', 'CMD ["true"]', '# a comment \\', 'VOLUME /unused'),
    {
      weight: 3,
      arbitrary: text(
        'COPY ',
        fc.oneof(one(''), text('--chown=', account, ' ')),
        one('', '', '--chmod=750 ', '--chmod=0644 '),
        fc.oneof(
          text(sources, ' ', place, one('', '/')),
          text(sources, one(' .', ' ./')),
          text('run.sh ', one('other', 'tree'), ' ', place, '/'),
          one('["with space", "-dash", "/odd names/"]'),
        ),
      ),
    },
  );

const dockerfile = text(
  one('', 'ARG GLOBAL=g\n', 'ARG GLOBAL=base\n\n'),
  one('FROM generated', 'FROM --platform=linux/amd64 generated:latest AS only', 'from generated'),
  ...[1, 2, 3, 4, 5, 6].flatMap((at) => ['\n', instruction(at)]),
  '\n',
);

export const generateDockerfiles = (seed, count) => fc.sample(dockerfile, { seed, numRuns: count });
