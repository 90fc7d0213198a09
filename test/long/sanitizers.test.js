/** The native code's tests, in a copy of the checkout whose addon, jail and guest agent have ASan and UBSan. */
import assert from 'node:assert/strict';
import { execFileSync, spawnSync } from 'node:child_process';
import { appendFileSync, cpSync, mkdirSync, readFileSync, rmSync, symlinkSync, writeFileSync } from 'node:fs';
import { basename, join } from 'node:path';
import { after, before, test } from 'node:test';
import { readConfig } from '../../dist/domain/process/config.js';
import { guestFiles } from '../../dist/infra/setup/guest-files.js';
import { cleanEnvironment, repository, scratchFolder } from '../support/processes.js';

const copy = scratchFolder();
const [build, cacheDir] = ['build', 'cache'].map((name) => join(copy, name));
const output = (command, options) =>
  execFileSync(command[0], command.slice(1), { encoding: 'utf8', ...options }).trim();

/** The agent is init and the jail gets no variables, so their settings are compiled in. */
const settingsSource = `const char *__asan_default_options(void);
const char *__asan_default_options(void) { return "detect_leaks=0:quarantine_size_mb=8:verify_asan_link_order=0"; }\n`;

/** ASan cannot be linked statically. A second archive overlays the first with that agent and its libraries. */
function packAgent() {
  const usual = guestFiles(readConfig(process.env));
  const own = guestFiles({ cacheDir });
  mkdirSync(own.initramfsFolder, { recursive: true });
  symlinkSync(usual.imageFolder, own.imageFolder);
  const tree = join(copy, 'tree');
  cpSync(join(build, 'agent'), join(tree, 'init'));
  for (const library of output(['ldd', join(build, 'agent')]).match(/\/\S+/g)) {
    cpSync(library, join(tree, library), { dereference: true });
  }
  cpSync(usual.initramfs, own.initramfs);
  const pack = 'find . | cpio --create --format=newc --quiet';
  appendFileSync(own.initramfs, execFileSync('sh', ['-c', pack], { cwd: tree, maxBuffer: 1 << 28 }));
}

before(() => {
  for (const name of ['dist', 'test', 'native', 'infra', 'package.json']) {
    cpSync(join(repository, name), join(copy, name), { recursive: true });
  }
  symlinkSync(join(repository, 'node_modules'), join(copy, 'node_modules'));
  mkdirSync(build);
  writeFileSync(join(copy, 'settings.c'), settingsSource);
  const settings = {
    OUT: build,
    NODE_API_HEADERS: join(repository, 'node_modules/node-api-headers/include'),
    NODE_ADDON_API: join(repository, 'node_modules/node-addon-api'),
    SANITIZE: '-fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer -g1 -O1',
    STATIC: `-static-libasan -static-libubsan ${join(copy, 'settings.c')}`,
  };
  output(['make', '-j2', '-C', join(copy, 'native'), ...Object.entries(settings).map((pair) => pair.join('='))]);
  for (const name of ['coppice.node', 'agent', 'jail']) {
    assert.match(
      readFileSync(join(build, name), 'latin1'),
      /__asan_report_load8[^]*__ubsan_handle|__ubsan_handle[^]*__asan_report_load8/,
    );
  }
  packAgent();
});
after(() => rmSync(copy, { recursive: true }));

for (const file of ['test/unit/layer-store.test.js', 'test/vm/driver.test.js']) {
  test(`${basename(file)} passes under ASan and UBSan`, () => {
    // Node itself is not instrumented, and never frees all that it holds.
    const env = cleanEnvironment({
      COPPICE_CACHE_DIR: cacheDir,
      COPPICE_TIME_SCALE: '3',
      LD_PRELOAD: output(['cc', '-print-file-name=libasan.so']),
      ASAN_OPTIONS: 'detect_leaks=0',
    });
    const command = ['--test', '--test-reporter=spec', file];
    const { status, stdout, stderr } = spawnSync(process.execPath, command, { cwd: copy, env, encoding: 'utf8' });
    assert.equal(status, 0, stdout + stderr);
    assert.match(stdout, /pass [1-9]/);
    assert.doesNotMatch(stdout + stderr, /Sanitizer|runtime error/);
  });
}
