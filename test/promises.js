/** `npm run test:promises`: the most telling scenarios of the long suite, which CI runs after `npm test`. */
import { join } from 'node:path';
import { installRegistry } from './support/images.js';
import { becomeRoot } from './support/isolate.js';
import { namedTestsJob, runJobs } from './support/jobs.js';
import { repository } from './support/processes.js';
import { installClusterTools } from './support/tools.js';

/** The whole names of tests, by their file in test/long. The longest come first. */
const scenarios = {
  'recovery.test.js': ['a tree of 12 survives the loss of the host that runs half of it, and of its disk'],
  'crashes.test.js': [
    'with the host worker killed at each phase of a fork, the call ends with exactly N children of one instant',
  ],
  'network.test.js': [
    // Without this one, a broken stand-in would look like a rule that blocks.
    'the machine itself reaches every stand-in, so a guest that does not has been stopped',
    'each rule allows and blocks: at first, in a fork and its source, on another host, and after a live change',
  ],
  'templates.test.js': ['the CLI builds a Dockerfile from a private registry, and rebuilds only what changed'],
};

await installClusterTools();
await installRegistry();
await becomeRoot();
const jobs = Object.entries(scenarios).map(([file, names]) =>
  namedTestsJob(join(repository, 'test/long', file), names),
);
const havePassed = await runJobs(jobs, Number(process.env.TEST_LANES ?? 2));
process.exitCode = havePassed ? 0 : 1;
