import assert from 'node:assert/strict';
import { appendFileSync } from 'node:fs';
import { join } from 'node:path';
import { watchForLiveCopies } from '../support/copies.js';
import { Fleet } from '../support/fleet.js';
import { seededRandom } from '../support/property.js';
import { sleep, timeScale, until } from '../support/wait.js';
import { faultsOf } from './faults.js';
import { countHints, withFaultyHints } from './hints.js';
import { assertNothingLeaked } from './leaks.js';
import { Rollouts } from './rollouts.js';
import { Workload } from './workload.js';

const leaseSeconds = timeScale === 1 ? 4 : 2;
const clients = 3;
/** Checkpoints by time, by step, and none. */
const episodeOptions = [{ checkpointSeconds: 1, checkpointEvery: 2 }, { checkpointEvery: 1 }, {}];

/**
 * The seed fixes the faults after `firstFaults`, and the choice of calls, but not how they interleave.
 * Throws if a promise was broken.
 */
export async function runChaos({
  seed,
  operations,
  faults,
  rollouts: rolloutCount = 0,
  firstFaults = [],
  onProgress = () => {},
}) {
  const fleet = await Fleet.start({
    COPPICE_LEASE_SECONDS: String(leaseSeconds),
    COPPICE_GC_GRACE_SECONDS: '3',
    COPPICE_BASE_MEMORY_MB: '256',
    // Room for seven sandboxes on each, so that forks sometimes spill.
    COPPICE_HOST_MEMORY_MB: '1792',
    COPPICE_OVERCOMMIT: '1',
    ...withFaultyHints(seed),
  });
  let rollouts;
  try {
    await Promise.all([fleet.addMachine(), fleet.addMachine()]);
    const log = (line) => appendFileSync(join(fleet.folder, 'chaos.log'), `${new Date().toISOString()} ${line}\n`);
    const workload = new Workload(fleet, seededRandom(seed), log);
    rollouts = await Rollouts.start(fleet, log, episodeOptions);
    const violations = () => [...workload.violations, ...rollouts.violations];
    const random = seededRandom(seed + 1);
    const stopWatching = watchForLiveCopies(fleet.machines);
    const injected = {};
    let faultCount = 0;
    let hasBroken = false;
    const isOver = () =>
      hasBroken || violations().length > 0 || (workload.counts.operations >= operations && faultCount >= faults);

    const kinds = Object.entries(faultsOf(fleet, random, leaseSeconds * 1000 * timeScale, log)).flatMap(
      ([name, [weight, inject]]) => Array(weight).fill({ name, inject }),
    );
    const injectFaults = async () => {
      while (faultCount < faults) {
        // Spread over the run, so that the cluster is busy when each one comes.
        await until(
          'the workload makes progress',
          () => isOver() || workload.counts.operations >= ((faultCount + 0.5) * operations) / faults,
          180_000,
        );
        if (isOver()) return;
        const { name, inject } =
          kinds.find((kind) => kind.name === firstFaults[faultCount]) ?? kinds[Math.floor(random() * kinds.length)];
        log(`FAULT ${name}`);
        await inject();
        log('HEALED');
        injected[name] = (injected[name] ?? 0) + 1;
        if (++faultCount % 10 === 0) await fleet.request('POST', '/coppice/v1/gc').catch(() => {});
        onProgress(`${faultCount} faults, ${JSON.stringify({ ...workload.counts, ...rollouts.counts })}`);
      }
    };
    const callOn = async () => {
      while (!isOver()) if (!(await workload.step())) await sleep(200);
    };
    const runRollouts = async () => {
      while (!isOver() && rollouts.counts.rollouts < rolloutCount) {
        if (workload.counts.operations >= (rollouts.counts.rollouts * operations) / rolloutCount) {
          await rollouts.runOne();
        } else await sleep(200);
      }
    };
    await Promise.all([injectFaults(), runRollouts(), ...Array.from({ length: clients }, callOn)]).catch((error) => {
      hasBroken = true;
      throw error;
    });

    for (const tracked of workload.sandboxes) {
      await until(
        `${tracked.sandboxId} answers again`,
        async () => (await workload.read(tracked)) || !workload.sandboxes.has(tracked),
        120_000,
      );
    }
    assert.deepEqual([...violations(), ...stopWatching()], []);
    await rollouts.removeAll();
    await assertNothingLeaked(fleet);
    const { counts, causes: unrewarded } = rollouts;
    return { ...workload.counts, ...counts, unrewarded, faults: faultCount, injected, hints: countHints(fleet) };
  } catch (error) {
    process.env.KEEP_TEST_DATA = '1';
    console.error(`Chaos failed with seed ${seed}. Logs and Temporal's histories are in ${fleet.folder}.`);
    throw error;
  } finally {
    rollouts?.stop();
    await fleet.destroy();
  }
}
