/** The console in real Chromium, on a cluster of several hosts that is in trouble. */
import assert from 'node:assert/strict';
import { after, before, describe, test } from 'node:test';
import { openConsole, withoutChromium } from '../support/browser.js';
import { count, countingTask } from '../support/checkpoint-scenario.js';
import { Fleet } from '../support/fleet.js';
import { rlClient } from '../support/rl.js';
import { findSeaweed, withoutSeaweed } from '../support/tools.js';
import { until } from '../support/wait.js';
import { snapshotIdsOf } from '../../dist/storage/rl/kept-episodes.js';

describe('the console of a fleet', { skip: withoutChromium || (!findSeaweed() && withoutSeaweed) }, () => {
  let fleet;
  before(async () => {
    fleet = await Fleet.start();
    await fleet.addMachine();
  });
  after(() => fleet?.destroy());

  test('shows a lost host, and opens a terminal on another in an episode that the lost one ran', async (t) => {
    const episode = await rlClient(fleet).reset(countingTask, { keep: 'all' });
    for (const number of [1, 2]) await count(episode, number);
    await episode.close();
    await fleet.addMachine();
    const { page, press, look, sees } = await openConsole(t, fleet, 'hosts');
    for (const host of ['host-1', 'host-2']) await page.getByRole('row', { name: `${host} ready` }).waitFor();
    await until('its steps are in the store', async () => {
      const kept = [...(await fleet.catalog.rl.kept.records.all()).values()].flatMap(({ state }) =>
        snapshotIdsOf(state),
      );
      return (await Promise.all(kept.map((id) => fleet.catalog.store.get(`manifests/${id}`)))).every(Boolean);
    });
    await fleet.machine('host-1').powerOff({ wipe: true });
    await page.getByRole('row', { name: /^host-1 lost last heard \d+ (s|min) ago/ }).waitFor({ timeout: 200_000 });
    await sees('are from its last report');
    await look('hosts');
    await page.setViewportSize({ width: 390, height: 800 });
    await look('hosts');

    await press('link', 'Episodes');
    await press('link', episode.episodeId);
    await press('button', 'Terminal, step 1');
    await page.locator('.xterm-rows', { hasText: 'step 1 ~ $' }).waitFor();
    await page.keyboard.type('echo "[$counted]"\n');
    await page.locator('.xterm-rows', { hasText: '[ 1]' }).waitFor();
    await page.keyboard.type('exit\n');
    await page.locator('dialog').waitFor({ state: 'detached' });
  });

  test('says why a rollout failed, and runs it again', async (t) => {
    const policy = { type: 'activity', taskQueue: 'nobody' };
    const { rolloutId } = await rlClient(fleet).startRollout({ tasks: [countingTask], policy });
    const { page, press, look, sees, fact } = await openConsole(t, fleet, `rollout/${rolloutId}`);
    await page.getByRole('row', { name: /^g0m0 counting running/ }).waitFor();
    await fleet.withTemporal(({ workflow }) => workflow.getHandle(`rollout-${rolloutId}`).terminate());
    await sees('Its workflow was terminated');
    assert.equal(await fact('State').textContent(), 'failed');
    await press('button', 'Retry…');
    await look('retry');
    await press('button', 'Start');
    assert.equal(await fact('Retry of').textContent(), rolloutId);
    page.on('dialog', (dialog) => void dialog.accept());
    await press('button', 'Cancel');
    await fact('State').getByText('cancelled').waitFor();
  });

  test('warns that its data is old while the API stalls or Temporal is down, and recovers', async (t) => {
    const { sandboxId } = await fleet.create();
    const { page, look, sees } = await openConsole(t, fleet, `tree/${sandboxId}`);
    const warning = page.locator('#stale');
    await sees(`Tree of ${sandboxId}`);
    fleet.children.api.process.kill('SIGSTOP');
    t.after(() => fleet.children.api.process.kill('SIGCONT'));
    await warning.getByText(/^What you see is \d+ s old\. No answer for \d+ s\.$/).waitFor();
    fleet.children.api.process.kill('SIGCONT');
    await warning.waitFor({ state: 'hidden' });

    await fleet.children.temporal.kill();
    await warning.getByText(/^What you see is \d+ s old\. Temporal does not answer/).waitFor();
    await look('stale');
    fleet.start('temporal');
    await warning.waitFor({ state: 'hidden' });
  });
});
