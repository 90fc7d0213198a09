/** `npm run chaos -- [--seed N] [--operations N] [--faults N] [--rollouts N]` */
import { parseArgs } from 'node:util';
import { becomeRoot, runIsolated } from '../support/isolate.js';
import { findSeaweed, installTools, withoutSeaweed } from '../support/tools.js';
import { runChaos } from './chaos.js';

const defaults = { seed: Math.floor(Math.random() * 1e6), operations: 1000, faults: 100, rollouts: 10 };
const options = Object.fromEntries(
  Object.entries(defaults).map(([name, value]) => [name, { type: 'string', default: String(value) }]),
);
const plan = Object.fromEntries(
  Object.entries(parseArgs({ options }).values).map(([name, text]) => [name, Number(text)]),
);
if (!Object.values(plan).every(Number.isSafeInteger)) {
  throw new Error('--seed, --operations, --faults and --rollouts take whole numbers');
}

if (!process.env.TEST_IS_ISOLATED) {
  await installTools();
  if (!findSeaweed()) throw new Error(withoutSeaweed);
  await becomeRoot();
  process.exit(await runIsolated(process.argv));
}
console.log('Chaos', plan);
console.log(
  'Nothing durable lost, no wrong reward, no two live copies, nothing stuck or leaked:',
  await runChaos({ ...plan, onProgress: console.log }),
);
process.exit(0);
