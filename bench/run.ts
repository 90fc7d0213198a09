/** `npm run bench -- [names] [--rounds N] [--json FILE] [--plot FILE]`. Exits with 1 if a target is missed. */
import { writeFileSync } from 'node:fs';
import { cpus, totalmem } from 'node:os';
import { parseArgs } from 'node:util';
import { describeChoice } from '../dist/cli/serve.js';
import { readConfig } from '../dist/domain/process/config.js';
import { chooseDriver } from '../dist/host/vmm/choose.js';
import installStackImages from '../test/long/stack-forks.tools.js';
import { becomeRoot, runIsolated } from '../test/support/isolate.js';
import { installTools } from '../test/support/tools.js';
import { benchCapture } from './capture.js';
import { benchCheckpoint, benchThreshold } from './checkpoint.js';
import { benchControlPath } from './control-path.js';
import { benchCold } from './cold.js';
import { benchDensity } from './density.js';
import { benchFaults } from './faults.js';
import { benchFleet, benchTakeover } from './fleet.js';
import { benchFork } from './fork.js';
import { benchGateway } from './gateway.js';
import { benchHot, benchLatency, benchWide } from './latency.js';
import { benchLayers, installLayersTools } from './layers.js';
import { benchLists } from './lists.js';
import { benchMemory } from './memory.js';
import { benchNeighbours } from './neighbours.js';
import { benchOutage } from './outage.js';
import { benchOverload } from './overload.js';
import { plotForks } from './plot.js';
import { benchRollout } from './rollout.js';
import { isMet, type Row } from './rows.js';
import { benchStack } from './stack.js';
import { benchSteps } from './steps.js';
import { benchStorage } from './storage.js';
import { benchThroughput } from './throughput.js';
import { benchTree } from './tree.js';

const benchmarks = new Map(
  Object.entries({
    latency: benchLatency,
    control: benchControlPath,
    hot: benchHot,
    wide: benchWide,
    fork: benchFork,
    capture: benchCapture,
    checkpoint: benchCheckpoint,
    threshold: benchThreshold,
    throughput: benchThroughput,
    memory: benchMemory,
    density: benchDensity,
    overload: benchOverload,
    neighbours: benchNeighbours,
    storage: benchStorage,
    cold: benchCold,
    faults: benchFaults,
    rollout: benchRollout,
    steps: benchSteps,
    tree: benchTree,
    gateway: benchGateway,
    stack: benchStack,
    layers: benchLayers,
    fleet: benchFleet,
    takeover: benchTakeover,
    lists: benchLists,
    outage: benchOutage,
  }),
);

const { values, positionals } = parseArgs({
  allowPositionals: true,
  options: { rounds: { type: 'string', default: '5' }, json: { type: 'string' }, plot: { type: 'string' } },
});
const chosen = (positionals.length > 0 ? positionals : [...benchmarks.keys()]).map((name) => {
  const benchmark = benchmarks.get(name);
  if (!benchmark) throw new Error(`There is no benchmark ${name}; there are ${[...benchmarks.keys()].join(', ')}`);
  return benchmark;
});
if (!/^[1-9]\d*$/.test(values.rounds)) throw new Error('--rounds takes a whole number');

if (values.plot !== undefined && !chosen.includes(benchFork)) throw new Error('--plot needs the fork benchmark');

if (!process.env.TEST_IS_ISOLATED) {
  await installTools();
  if (chosen.includes(benchStack)) await installStackImages();
  if (chosen.includes(benchLayers)) await installLayersTools();
  await becomeRoot();
  process.exit(Number(await runIsolated([process.execPath, ...process.execArgv, ...process.argv.slice(1)])));
}

const hardware = `${cpus().length} × ${cpus()[0]?.model ?? ''}, ${Math.round(totalmem() / 2 ** 30)} GiB`;
const machine = `${hardware}; ${describeChoice(chooseDriver(readConfig(process.env).vmm))}`;
const rows: Row[] = [];
console.log(`${machine}\nTimes are p50 (p95).\n`);
for (const benchmark of chosen) {
  for (const row of await benchmark(Number(values.rounds))) {
    const { measure, figures, target } = row;
    const bound = target?.atMost === undefined ? `at least ${target?.atLeast ?? 0}` : `at most ${target.atMost}`;
    const mark = isMet(row) ? 'ok' : 'MISSED';
    const result = target ? `${target.value.toFixed(2)} (${bound}): ${figures}` : figures;
    console.log(`${(target ? mark : '').padEnd(6)} ${measure}\n       ${result}`);
    rows.push(row);
  }
  if (values.json !== undefined) writeFileSync(values.json, JSON.stringify({ machine, rows }, null, 2));
}
if (values.plot !== undefined) writeFileSync(values.plot, plotForks(rows));
process.exit(rows.every(isMet) ? 0 : 1);
