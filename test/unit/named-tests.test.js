/** `npm run test:promises` chooses tests by name, and must never pass without having run them. */
import assert from 'node:assert/strict';
import { rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { after, test } from 'node:test';
import { namedTestsJob } from '../support/jobs.js';
import { runToEnd, scratchFolder } from '../support/processes.js';

const folder = scratchFolder();
after(() => rmSync(folder, { recursive: true }));

const file = join(folder, 'sample.test.mjs');
writeFileSync(
  file,
  `import { describe, test } from 'node:test';
  test('passes (once)', () => {});
  test('passes (once), or not', () => { throw new Error('Not chosen'); });
  describe('a suite', () => test('passes inside', () => {}));
  describe('a skipped suite', { skip: true }, () => test('is in a skipped suite', () => {}));
  describe('is an empty suite', () => {});
  test('is skipped', { skip: 'no tool' }, () => {});
  test('skips itself', (t) => t.skip());
  test('is to do', { todo: true }, () => {});
  test('fails', () => { throw new Error('Broken'); });`,
);

function run(...names) {
  const { command, variables } = namedTestsJob(file, names);
  return runToEnd(command, variables);
}

test('only the named tests run', async () => {
  const { status, stdout, stderr } = await run('passes (once)', 'passes inside');
  assert.equal(status, 0, stdout + stderr);
});

const notPassing = [
  'does not exist',
  'is in a skipped suite',
  'is an empty suite',
  'is skipped',
  'skips itself',
  'is to do',
  'fails',
];
for (const name of notPassing) {
  test(`a named test that ${name} fails the run`, async () => {
    const { status, stderr } = await run('passes (once)', name);
    assert.equal(status, 1);
    assert.equal(stderr, `This test must pass, but it failed, was skipped or does not exist: ${name}\n`);
  });
}
