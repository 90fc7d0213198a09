/** `npm test`: the linter and the default suites. `npm test -- <suites or files> [node's --test flags]` runs only those. */
import { closeSync, openSync, readdirSync, readFileSync, rmSync } from 'node:fs';
import { join, relative } from 'node:path';
import { becomeRoot, runIsolated } from './support/isolate.js';
import { installLongTools, installPackage } from './support/long-tools.js';
import { repository, scratchFolder } from './support/processes.js';
import { installTools } from './support/tools.js';

/** The longest come first. */
const defaultSuites = ['system', 'vm', 'unit'];
const suites = [...defaultSuites, 'long'];
const repeatedCharacters = 6000;

const flags = process.argv.slice(2).filter((argument) => argument.startsWith('-'));
const named = process.argv.slice(2).filter((argument) => !argument.startsWith('-'));
const filesOf = (suite) =>
  readdirSync(join(repository, 'test', suite))
    .filter((name) => name.endsWith('.test.js'))
    .map((name) => join(repository, 'test', suite, name));

/** The product's source has already been checked: `coppice setup` compiles, and stops at any error. */
const checks = [
  ['eslint', '--max-warnings=0', '.'],
  ['prettier', '--check', '--log-level=warn', '.'],
  ['tsc', '--project', 'tsconfig.scripts.json'],
].map(([name, ...args]) => ({
  name,
  command: [process.execPath, join(repository, 'node_modules/.bin', name), ...args],
}));

const jobOf = (file) => ({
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

/** Each job has namespaces of its own. Jobs that run side by side are shown as each ends. */
async function runJobs(jobs, laneCount) {
  const scratch = scratchFolder();
  const failed = [];
  const runLane = async (_, lane) => {
    for (let job; (job = jobs.shift());) {
      const log = join(scratch, `lane-${lane}`);
      const startedAt = Date.now();
      const output = openSync(log, 'w');
      const status = await runIsolated(
        job.command,
        { TEST_SEEDS: scratch },
        laneCount === 1 ? 'inherit' : ['ignore', output, output],
      );
      closeSync(output);
      const printed = readFileSync(log, 'utf8');
      console.log(
        `${printed}==> ${job.name} ${status === 0 ? 'passed' : 'FAILED'} in ${Math.round((Date.now() - startedAt) / 1000)} s\n`,
      );
      if (status !== 0) failed.push({ name: job.name, printed });
    }
  };
  await Promise.all(Array.from({ length: laneCount }, runLane));
  rmSync(scratch, { recursive: true });
  return failed;
}

const isWhole = named.length === 0;
const files = (isWhole ? defaultSuites : named).flatMap((name) => (suites.includes(name) ? filesOf(name) : name));
await installTools();
if (files.some((file) => file.includes('long/'))) await installLongTools();
await becomeRoot();
if (files.some((file) => file.endsWith('package.test.js'))) await installPackage();
const jobs = files.map(jobOf);
// While the first files make the seed that the others share, the linter has a lane.
if (isWhole) jobs.splice(2, 0, ...checks);
const failed = await runJobs(jobs, Number(process.env.TEST_LANES ?? (isWhole ? 3 : 1)));
// Said again, because a CI server may keep only the end of a long log.
for (const { name, printed } of failed) console.error(`${printed.slice(-repeatedCharacters)}Failed: ${name}\n`);
process.exitCode = failed.length > 0 ? 1 : 0;
