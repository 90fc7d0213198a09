import type { Connection } from '../client/connection.js';
import { ignore } from '../domain/async.js';
import type { EpisodeFork } from '../domain/rl/inspection.js';
import { quotedWords } from '../domain/shell-words.js';
import { exec } from './sandbox/exec.js';
import { Guest } from './sandbox/guest.js';

/** Runs `words`, or else a shell on this process's input, and then kills the fork. Gives the exit status. */
export async function enterFork(api: Connection, fork: EpisodeFork, words: readonly string[]): Promise<number> {
  const { sandboxId, user, rcFile, step } = fork;
  const hasTerminal = words.length === 0 && process.stdin.isTTY;
  // One word is a line for the shell. The state that the file restores includes the arguments, so they are quoted.
  const line = words.length > 1 ? quotedWords(words) : (words[0] ?? '. /dev/stdin');
  const args = hasTerminal ? ['--rcfile', rcFile, '-i'] : ['-c', `. ${rcFile}\n${line}`];
  if (hasTerminal) {
    console.error(`This is a fork of step ${step}, and ends with the shell. The episode does not change.`);
  }
  try {
    const launch = { words: ['/bin/bash', ...args], envs: {}, hasTerminal, hasInput: words.length === 0 };
    return await exec(await Guest.open(api, sandboxId, user), launch);
  } finally {
    process.stdin.destroy();
    await api.call('DELETE', `/sandboxes/${sandboxId}`).catch(ignore);
  }
}
