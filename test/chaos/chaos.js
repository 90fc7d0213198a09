import assert from 'node:assert/strict';
import { appendFileSync, readdirSync } from 'node:fs';
import { join } from 'node:path';
import { manifestKey, readRoot, tableKey } from '../../dist/storage/remote/manifest.js';
import { packKey } from '../../dist/storage/remote/pack.js';
import { watchForLiveCopies } from '../support/copies.js';
import { Fleet } from '../support/fleet.js';
import { standbysIn } from '../support/processes.js';
import { seededRandom } from '../support/property.js';
import { sleep, until } from '../support/wait.js';
import { faultsOf } from './faults.js';
import { countHints, withFaultyHints } from './hints.js';
import { Workload } from './workload.js';

const leaseSeconds = 4;
const clients = 3;

async function assertNothingLeaked(fleet) {
  const noneOpen = async (temporal) => {
    await fleet.killAll();
    const open = [];
    for await (const { workflowId } of temporal.workflow.list({
      query: "WorkflowType = 'sandbox' AND ExecutionStatus = 'Running'",
    })) {
      open.push(workflowId);
    }
    return assert.deepEqual(open, []) ?? true;
  };
  await fleet.withTemporal((temporal) => until('no workflow is stuck', () => noneOpen(temporal), 90_000));
  for (const { paths } of fleet.machines) {
    const isOfStandby = (name) => standbysIn(paths).some((vmId) => name.startsWith(vmId));
    const left = () =>
      [paths.vms, paths.pins, paths.journal, paths.scratch]
        .flatMap((folder) => readdirSync(folder, { recursive: true }))
        .filter((name) => name !== 'builds' && !isOfStandby(name));
    await until('the host holds nothing', () => assert.deepEqual(left(), []) ?? true);
    const unowned = () =>
      readdirSync(paths.layers).filter(
        (name) => /^(disk|memory)-\w+$/.test(name) && !readdirSync(paths.layers).includes(`${name}.origin`),
      );
    await until('the host has only cache', () => assert.deepEqual(unowned(), []) ?? true);
  }

  const { store, templates } = fleet.catalog;
  for (const { templateId, name } of (await templates.records.all()).values()) {
    if (name !== 'base') await fleet.call('DELETE', `/templates/${templateId}`);
  }
  const roots = await Promise.all(
    (await templates.find('base')).builds.map(({ snapshot }) => readRoot(store, snapshot.snapshotId)),
  );
  const needed = roots.flatMap((root) => [
    manifestKey(root.snapshotId),
    ...root.packs.map(packKey),
    ...[...root.memory, ...root.disk].map(({ tableId }) => tableKey(tableId)),
  ]);
  await until(
    'the store holds only the base template',
    async () => {
      await fleet.collectGarbage();
      const stored = await Promise.all(
        ['manifests/', 'tables/', 'packs/', 'checkpoints/'].map((prefix) => store.list(prefix)),
      );
      return assert.deepEqual(new Set(stored.flat().map(({ key }) => key)), new Set(needed)) ?? true;
    },
    120_000,
  );
}

/**
 * The seed fixes the faults after `firstFaults`, and the choice of calls, but not how they interleave.
 * Throws if a promise was broken.
 */
export async function runChaos({ seed, operations, faults, firstFaults = [], onProgress = () => {} }) {
  const fleet = await Fleet.start({
    COPPICE_LEASE_SECONDS: String(leaseSeconds),
    COPPICE_GC_GRACE_SECONDS: '3',
    COPPICE_BASE_MEMORY_MB: '256',
    // Room for seven sandboxes on each, so that forks sometimes spill.
    COPPICE_HOST_MEMORY_MB: '1792',
    COPPICE_OVERCOMMIT: '1',
    ...withFaultyHints(seed),
  });
  try {
    await Promise.all([fleet.addMachine(), fleet.addMachine()]);
    const log = (line) => appendFileSync(join(fleet.folder, 'chaos.log'), `${new Date().toISOString()} ${line}\n`);
    const workload = new Workload(fleet, seededRandom(seed), log);
    const random = seededRandom(seed + 1);
    const stopWatching = watchForLiveCopies(fleet.machines);
    const injected = {};
    let faultCount = 0;
    let hasBroken = false;
    const isOver = () =>
      hasBroken || workload.violations.length > 0 || (workload.counts.operations >= operations && faultCount >= faults);

    const kinds = Object.entries(faultsOf(fleet, random, leaseSeconds * 1000, log)).flatMap(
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
        onProgress(`${faultCount} faults, ${JSON.stringify(workload.counts)}`);
      }
    };
    const callOn = async () => {
      while (!isOver()) if (!(await workload.step())) await sleep(200);
    };
    await Promise.all([injectFaults(), ...Array.from({ length: clients }, callOn)]).catch((error) => {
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
    assert.deepEqual([...workload.violations, ...stopWatching()], []);
    await assertNothingLeaked(fleet);
    return { ...workload.counts, faults: faultCount, injected, hints: countHints(fleet) };
  } catch (error) {
    process.env.KEEP_TEST_DATA = '1';
    console.error(`Chaos failed with seed ${seed}. Logs and Temporal's histories are in ${fleet.folder}.`);
    throw error;
  } finally {
    await fleet.destroy();
  }
}
