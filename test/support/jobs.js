/** Runs test files and checks, each in namespaces of its own. A job is a `name`, a `command` and maybe `variables`. */
import { closeSync, openSync, readFileSync, rmSync } from 'node:fs';
import { join, relative } from 'node:path';
import { runIsolated } from './isolate.js';
import { repository, scratchFolder } from './processes.js';

const repeatedCharacters = 6000;

export const testJob = (file, flags) => ({
  name: relative(repository, file),
  command: [
    process.execPath,
    '--test',
    '--test-reporter=spec',
    `--test-timeout=${(file.includes('long/') ? 60 : 20) * 60_000}`,
    ...flags,
    file,
  ],
});

const exactPattern = (name) => `^${name.replace(/[\\^$.*+?()[\]{}|/]/g, '\\$&')}$`;

/** Runs only the tests of these names, and fails unless each of them ran and passed. */
export function namedTestsJob(file, names) {
  const flags = [
    '--test-reporter-destination=stdout',
    `--test-reporter=${join(repository, 'test/support/required-tests.js')}`,
    '--test-reporter-destination=stderr',
    ...names.map((name) => `--test-name-pattern=${exactPattern(name)}`),
  ];
  return { ...testJob(file, flags), variables: { TEST_REQUIRED: JSON.stringify(names) } };
}

/** Runs each job once, and returns whether all passed. Jobs that run side by side are shown as each ends. */
export async function runJobs(jobs, laneCount) {
  const scratch = scratchFolder();
  const waiting = [...jobs];
  const failed = [];

  async function runJob({ name, command, variables }, log) {
    const startedAt = Date.now();
    const output = openSync(log, 'w');
    const stdio = laneCount === 1 ? 'inherit' : ['ignore', output, output];
    const status = await runIsolated(command, { ...variables, TEST_SEEDS: scratch }, stdio);
    closeSync(output);
    const printed = readFileSync(log, 'utf8');
    const seconds = Math.round((Date.now() - startedAt) / 1000);
    console.log(`${printed}==> ${name} ${status === 0 ? 'passed' : 'FAILED'} in ${seconds} s\n`);
    if (status !== 0) failed.push({ name, printed });
  }

  async function runLane(lane) {
    while (waiting.length > 0) await runJob(waiting.shift(), join(scratch, `lane-${lane}`));
  }

  await Promise.all(Array.from({ length: laneCount }, (_, lane) => runLane(lane)));
  rmSync(scratch, { recursive: true });
  // Said again, because a CI server may keep only the end of a long log.
  for (const { name, printed } of failed) console.error(`${printed.slice(-repeatedCharacters)}Failed: ${name}\n`);
  return failed.length === 0;
}
