/** `npm test`: the linter and the default suites. `npm test -- <suites or files> [node's --test flags]` runs only those. */
import { readdirSync } from 'node:fs';
import { join } from 'node:path';
import { becomeRoot } from './support/isolate.js';
import { runJobs, testJob } from './support/jobs.js';
import { installLongTools, installPackage } from './support/long-tools.js';
import { installOwnTools } from './support/own-tools.js';
import { repository } from './support/processes.js';
import { installTools } from './support/tools.js';

/** The longest come first. */
const defaultSuites = ['system', 'vm', 'unit'];
const suites = [...defaultSuites, 'long'];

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

const isWhole = named.length === 0;
const files = (isWhole ? defaultSuites : named).flatMap((name) => (suites.includes(name) ? filesOf(name) : name));
await installTools();
if (files.some((file) => file.includes('long/'))) await installLongTools();
await installOwnTools(files);
await becomeRoot();
if (files.some((file) => file.endsWith('package.test.js'))) await installPackage();
const jobs = files.map((file) => testJob(file, flags));
// While the first files make the seed that the others share, the linter has a lane.
if (isWhole) jobs.splice(2, 0, ...checks);
const havePassed = await runJobs(jobs, Number(process.env.TEST_LANES ?? (isWhole ? 3 : 1)));
process.exitCode = havePassed ? 0 : 1;
