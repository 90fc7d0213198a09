import { CoppiceError } from '../../dist/domain/errors.js';
import { nothingRun, resultOf } from '../../dist/domain/rl/actions.js';

/** More activities for a stand-in host: forks, saves and the phases of a task, none of which does anything. */
export function standInWork(host) {
  const { steps } = host.plane.catalog.rl;
  const checkpoints = new Map();
  const requireVm = (sandboxId) => {
    if (!host.sandboxes.has(sandboxId)) throw new CoppiceError('VmLost', 'it is not here');
  };
  return {
    captureSandbox({ sandboxId, operationId, source, childIds }) {
      requireVm(sandboxId);
      if (source === 'pauses') host.sandboxes.delete(sandboxId);
      const snapshot = { snapshotId: operationId, hostId: host.hostId, takenAt: Date.now() };
      for (const id of [sandboxId, ...childIds]) checkpoints.set(id, snapshot);
      const children = childIds.map((id) => ({ sandboxId: id, outcome: 'spilled' }));
      return { snapshot, sourceRuns: source !== 'pauses', children };
    },
    inspectSandbox: ({ sandboxId }) => ({
      running: host.sandboxes.has(sandboxId),
      reason: 'it is not here',
      checkpoint: checkpoints.get(sandboxId),
    }),
    awaitSnapshot() {},
    setSandboxNetwork: ({ sandboxId }) => requireVm(sandboxId),
    setUpTask: () => true,
    async runStep({ sandboxId, path }) {
      requireVm(sandboxId);
      const turn = await steps.append(path, { calls: [{ id: 'call', name: 'bash', command: 'true' }] }, [nothingRun]);
      return { result: resultOf(turn, path.length), hasCalls: true, durationMs: 1, storedBytes: 1 };
    },
    placeTests: () => ({}),
    runVerifier: () => ({ reward: 1, rewards: { reward: 1 }, error: null }),
  };
}
