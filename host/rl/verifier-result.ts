/** Reads what a verifier has left in its guest. */
import { hasType, messageOf } from '../../domain/errors.js';
import { observationText } from '../../domain/rl/actions.js';
import type { Observation } from '../../domain/rl/episode.js';
import { rlLimits } from '../../domain/rl/limits.js';
import type { VerifierResult } from '../../domain/rl/messages.js';
import { noReward, readReward, resultOfRewards } from '../../domain/rl/rewards.js';
import type { Task } from '../../domain/rl/task.js';
import { whyTestsDidNotRun } from '../../domain/rl/unrun-tests.js';
import { isGuestError } from '../guest/agent.js';
import type { Shell } from './shell.js';
import { unlessGuestError } from './transfers.js';

export const verifierLogs = '/logs/verifier';
const rewardFiles = ['reward.json', 'reward.txt'] as const;
const maxScannedBytes = 1 << 20;

/** What the guest or the task is to blame for, as against the cluster. */
export const isGuestsFault = (error: unknown): boolean =>
  isGuestError(error) || hasType(error, 'BadRequest', 'Busy', 'Unauthorized');

export async function blamingGuest<Value>(work: () => Promise<Value>): Promise<Value | { fault: string }> {
  try {
    return await work();
  } catch (error) {
    if (!isGuestsFault(error)) throw error;
    return { fault: messageOf(error) };
  }
}

async function readResult(
  shell: Shell,
  seen: Observation,
  { timeoutSeconds, scoresExitCode }: Task['verifier'],
): Promise<VerifierResult> {
  if (seen.timedOut) return noReward(`The verifier was killed; its limit is ${timeoutSeconds} s`);
  for (const name of rewardFiles) {
    const read = await blamingGuest(() =>
      shell.files.readSmall(`${verifierLogs}/${name}`, rlLimits.rewardFileBytes).catch(unlessGuestError('ENOENT')),
    );
    if (read) {
      return 'fault' in read ? noReward(`Cannot read ${name}: ${read.fault}`) : readReward(name, read.toString());
    }
  }
  if (scoresExitCode) return resultOfRewards({ reward: Number(seen.exitCode === 0) });
  return noReward(`The verifier wrote no reward file. It printed: ${observationText(seen)}`);
}

/** The observation has lost its middle. Of a very long output, its two ends have to do. */
async function wholeOutput(shell: Shell, seen: Observation): Promise<string> {
  if (seen.omittedBytes === 0) return seen.output;
  const read = await blamingGuest(() => shell.files.readSmall(`${verifierLogs}/test-stdout.txt`, maxScannedBytes));
  return 'fault' in read ? seen.output : read.toString();
}

/** As under Harbor, the verifier's exit status does not matter if it wrote a reward in time. */
export async function judge(shell: Shell, seen: Observation, verifier: Task['verifier']): Promise<VerifierResult> {
  const result = await readResult(shell, seen, verifier);
  const isZero = result.rewards && (result.reward ?? Object.values(result.rewards).find(Boolean) ?? 0) === 0;
  const warning = isZero ? whyTestsDidNotRun(await wholeOutput(shell, seen)) : undefined;
  return warning === undefined ? result : { ...result, warning };
}
