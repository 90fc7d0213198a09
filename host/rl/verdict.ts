/** Reads what a verifier has left in its guest. */
import { hasType, messageOf } from '../../domain/errors.js';
import { observationText } from '../../domain/rl/actions.js';
import type { Observation } from '../../domain/rl/episode.js';
import { rlLimits } from '../../domain/rl/limits.js';
import type { Verdict } from '../../domain/rl/messages.js';
import { noReward, readReward, verdictOf } from '../../domain/rl/rewards.js';
import type { Task } from '../../domain/rl/task.js';
import { isGuestError } from '../guest/agent.js';
import type { Shell } from './shell.js';
import { unlessGuestError } from './transfers.js';

export const verifierLogs = '/logs/verifier';
const rewardFiles = ['reward.json', 'reward.txt'] as const;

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

export async function judge(
  shell: Shell,
  seen: Observation,
  { timeoutSeconds, scoresExitCode }: Task['verifier'],
): Promise<Verdict> {
  // After a worker's restart, a deadline shows only as the signal.
  if (seen.timedOut || seen.exitCode === 137)
    return noReward(`The verifier was killed; its limit is ${timeoutSeconds} s`);
  for (const name of rewardFiles) {
    const read = await blamingGuest(() =>
      shell.files.readSmall(`${verifierLogs}/${name}`, rlLimits.rewardFileBytes).catch(unlessGuestError('ENOENT')),
    );
    if (read)
      return 'fault' in read ? noReward(`Cannot read ${name}: ${read.fault}`) : readReward(name, read.toString());
  }
  if (scoresExitCode) return verdictOf({ reward: Number(seen.exitCode === 0) });
  return noReward(`The verifier wrote no reward file. It printed: ${observationText(seen)}`);
}
