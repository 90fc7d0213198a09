/** The parts of a task that use sandboxes of their own, which are gone when they return. */
import { CancellationScope } from '@temporalio/workflow';
import { hasType, problemOf } from '../../domain/errors.js';
import { shortMessage } from '../../domain/rl/excerpts.js';
import type { EpisodeCheckpoint, VerifierResult } from '../../domain/rl/messages.js';
import { newOperationId } from '../sandbox/operations.js';
import { control } from '../shared/rl-activities.js';
import { type SandboxOrigin, EpisodeSandbox, SandboxLost, isFall, maxFalls, type Owner } from './episode-sandbox.js';

export interface Finding {
  readonly verdict: VerifierResult;
  /** Why there is no reward, if the guest went down each time, or a separate verifier could not be set up. */
  readonly cause?: 'fall' | 'environment';
}

async function withBox<Value>(
  owner: Owner,
  birth: SandboxOrigin,
  work: (box: EpisodeSandbox) => Promise<Value>,
): Promise<Value> {
  const box = new EpisodeSandbox(newOperationId(), owner);
  try {
    await box.start(birth);
    return await work(box);
  } finally {
    await box.kill();
  }
}

export function setUpTask(owner: Owner): Promise<EpisodeCheckpoint> {
  const { image, snapshot, isFromSnapshot, egress, setupMs } = owner.plan.environment;
  return withBox(owner, { role: 'setup', image, from: { snapshot }, isFromSnapshot, egress }, async (box) => {
    await box.call('Set up', 'agent', setupMs, (host, call) => host.setUpTask(call));
    const { sandboxId } = box;
    return { step: 0, snapshot: await box.keep('pause'), sandboxId, rootId: sandboxId, agentMs: 0, storedBytes: 0 };
  });
}

export function tryStarting(owner: Owner, from: EpisodeCheckpoint): Promise<void> {
  const { image, egress } = owner.plan.environment;
  return withBox(owner, { role: 'verifier', image, from, egress }, () => Promise.resolve());
}

function faulty(what: string, fault: string, cause?: Finding['cause']): Finding {
  const error = shortMessage(`${what}: ${fault}`);
  return { verdict: { reward: null, rewards: null, error }, cause };
}

async function runTests(box: EpisodeSandbox, { plan: { verifier } }: Owner, artifactsId?: string): Promise<Finding> {
  const { fault } = await box.call('Place the tests', 'verifier', 0, (host, call) =>
    host.placeTests(call, artifactsId),
  );
  if (fault !== undefined) return faulty('Cannot place the tests', fault);
  return { verdict: await box.call('Verify', 'verifier', verifier.timeoutMs, (host, call) => host.runVerifier(call)) };
}

async function gradeFork(owner: Owner, from: EpisodeCheckpoint): Promise<Finding> {
  const { environment, verifier } = owner.plan;
  const collect = (box: EpisodeSandbox) =>
    box.call('Collect', 'agent', verifier.collectMs, (host, call) => host.collectArtifacts(call));
  const fork = { role: 'verifier', image: environment.image, from } as const;
  const separate = verifier.environment;
  if (!separate) {
    return withBox(owner, { ...fork, egress: verifier.egress }, async (box) => {
      if (verifier.collectMs > 0) await collect(box);
      return runTests(box, owner);
    });
  }

  const { artifactsId, fault } = await withBox(owner, { ...fork, egress: environment.egress }, collect);
  if (artifactsId === undefined) return faulty('Cannot take the artifacts', fault ?? '');
  const progress = { hasArtifacts: false };
  try {
    const birth = {
      role: 'verifier',
      image: separate.image,
      from: { snapshot: separate.snapshot },
      isFromSnapshot: separate.isFromSnapshot,
      egress: separate.egress,
    } as const;
    return await withBox(owner, birth, async (box) => {
      await box.call('Set up the verifier', 'verifier', separate.setupMs, (host, call) => host.setUpTask(call));
      if (JSON.stringify(separate.egress) !== JSON.stringify(verifier.egress)) await box.setNetwork(verifier.egress);
      progress.hasArtifacts = true;
      return runTests(box, owner, artifactsId);
    });
  } catch (error) {
    if (hasType(error, 'SetupFailed')) {
      return faulty("The verifier's environment", problemOf(error).message, 'environment');
    }
    // Nothing of the agent's has reached that guest yet.
    if (!progress.hasArtifacts && isFall(error)) throw new SandboxLost(error.message, false);
    throw error;
  } finally {
    await CancellationScope.nonCancellable(() => control.dropScratch(artifactsId));
  }
}

/** Grades a fork of the checkpoint, so the agent's own sandbox never sees the tests. */
export async function gradeCheckpoint(owner: Owner, from: EpisodeCheckpoint): Promise<Finding> {
  for (let falls = 1; ; falls++) {
    try {
      return await gradeFork(owner, from);
    } catch (error) {
      if (!isFall(error)) throw error;
      if (falls === maxFalls) return faulty(`The verifier's guest went down ${falls} times`, error.message, 'fall');
    }
  }
}
