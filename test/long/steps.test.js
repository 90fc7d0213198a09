import assert from 'node:assert/strict';
import { after, before, test } from 'node:test';
import { sh } from '../support/client.js';
import { Local } from '../support/local.js';
import { seed } from '../support/property.js';
import { rlClient } from '../support/rl.js';
import { generateSteps } from '../support/step-generator.js';
import { expecting } from '../support/step-scenario.js';

let local;
before(async () => (local = await Local.start()));
after(() => local?.destroy());

async function startEpisode(t, options) {
  const task = { id: 'shell', instruction: 'Use the shell.', verify: 'true' };
  const episode = await rlClient(local).reset(task, { idleSeconds: 0, ...options });
  t.after(() => episode.close());
  return episode;
}

/** That bash counts lines from its first step, and ours from each. */
const comparable = (output) => output.replace(/^(.*?)(bash|environment): line \d+:/gm, '$1$2:');

/** Runs them as one script, in a sandbox of its own. A mark after each leaves `$?` as it was. */
async function inOneBash(steps) {
  const opening = `exec 9>&1; mark() { builtin printf '\\1%s\\2' "$1" >&9; return "$1"; }`;
  const sandbox = await local.create();
  await sandbox.files.write('/home/user/.steps', [opening, ...steps.map((step) => `${step}\nmark $?`)].join('\n'));
  const printed = await sh(sandbox, 'env -u OLDPWD bash -c "$(< .steps)" < /dev/null 2>&1 | base64', { timeoutMs: 0 });
  const parts = Buffer.from(printed, 'base64').toString().split('\x02');
  return parts.slice(0, -1).map((part) => {
    const [output, status] = part.split('\x01');
    return { output: comparable(output), exitCode: Number(status) };
  });
}

test('200 generated steps print and end as in one long-lived bash that writes to a pipe', async (t) => {
  t.diagnostic(`seed ${seed}`);
  const steps = generateSteps(seed, 200);
  const [episode, expected] = await Promise.all([startEpisode(t), inOneBash(steps)]);
  assert.equal(expected.length, steps.length);
  for (const [index, step] of steps.entries()) {
    const { output, exitCode } = await episode.step(step);
    assert.deepEqual({ index, step, output: comparable(output), exitCode }, { index, step, ...expected[index] });
  }
});

test('the next step works, whatever a step did to its shell', async (t) => {
  const episode = await startEpisode(t);
  const expect = expecting(episode);
  await expect('kept=yes; cd /tmp', '');
  for (const [command, output, exitCode] of [
    ['echo before; exec echo replaced', 'before\nreplaced\n', 0],
    ['echo before; kill -9 $$', 'before\n', 137],
    ['echo before; kill -9 -1; echo after', 'before\nafter\n', 0],
    ['echo before; exec >&- 2>&-; exit 4', 'before\n', 4],
    ['echo "open', 'bash: line 1: unexpected EOF while looking for matching `"\'\n', 2],
    ['fi', "bash: line 1: syntax error near unexpected token `fi'\nbash: line 1: `fi'\n", 2],
    // As a script does, bash 5.2 keeps the last status for this kind of bad syntax.
    ['exec 3>&2 2> /dev/null\n[[ a b ]]', '', 0],
    ['set -eu; false; echo never', '', 1],
  ]) {
    await expect(command, output, exitCode);
    await expect('false; echo $kept $PWD $unset_name', 'yes /tmp\n');
  }
});

test('steps need no room on the disk or in /dev/shm', async (t) => {
  const expect = expecting(await startEpisode(t));
  const fill =
    'sudo fallocate -l 1T /filler; sudo sh -c "cat /dev/zero > /rest"; sudo mount -o remount,size=4k /dev/shm';
  await expect(`{ ${fill}; cat /dev/zero > /dev/shm/rest; } 2> /dev/null; kept=yes; echo full`, 'full\n');
  await expect('echo text 2> /dev/null > /var/tmp/more || echo refused; exit 1', 'refused\n', 1);
  await expect('echo $kept', 'yes\n');
});

test('what a background job prints between two steps opens the second', async (t) => {
  const episode = await startEpisode(t);
  const expect = expecting(episode);
  await expect('mkfifo /tmp/go /tmp/done; (cat /tmp/go; echo > /tmp/done) &', '');
  await sh(await local.connect((await episode.describe()).sandboxId), 'echo between > /tmp/go; cat /tmp/done');
  await expect('echo own', 'between\nown\n');
});
