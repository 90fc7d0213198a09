import assert from 'node:assert/strict';

/** Gives a function that runs a step and requires its whole output and its exit code. */
export const expecting =
  (episode) =>
  async (command, output, exitCode = 0) => {
    const seen = await episode.step(command);
    assert.deepEqual([seen.output, seen.exitCode, seen.timedOut], [output, exitCode, false], command);
  };

/** An episode's steps behave as in one bash, through `exit`, a timeout and a branching. `coppice` is a client. */
export async function stepScenario(coppice) {
  const task = { id: 'steps', instruction: 'Use the shell.', verify: 'true' };
  const episode = await coppice.reset(task, { idleSeconds: 0 });
  const expect = expecting(episode);
  await expect('echo first line; echo two > /dev/stderr; echo three', 'first line\ntwo\nthree\n');
  await expect('sudo find /var/tmp -mindepth 1 -delete; echo gone', 'gone\n');
  await expect('nothing-here', 'bash: line 1: nothing-here: command not found\n', 127);
  await expect('shopt -s extglob\nkind() { case $1 in +([0-9])) echo number ;; esac; }\nshopt -u extglob', '');
  await expect('trap "echo bye" EXIT; cd /tmp; kept=yes; sleep 700 & exit 3', 'bye\n', 3);

  const late = await episode.step({ command: 'echo begun; timeout 600 sleep 701', timeoutSeconds: 10 });
  assert.deepEqual([late.output, late.timedOut], ['begun\n', true]);
  await expect('echo $PWD $kept; pgrep -ax sleep | cut -d" " -f3', '/tmp yes\n700\n');
  await expect('shopt -s extglob; kind 12', 'number\n');

  await expect('exec 3> note; (exit 5) & job=$!', '');
  const [branch] = await episode.branch(1);
  const { sandboxId } = await branch.describe();
  await expecting(branch)('wait $job; echo $? $E2B_SANDBOX_ID >&3; cat note', `5 ${sandboxId}\n`);
  await Promise.all([episode.close(), branch.close()]);
}
