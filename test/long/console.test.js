/** The console in real Chromium, on one machine. console-faults.test.js has a cluster in trouble. */
import assert from 'node:assert/strict';
import { execFileSync } from 'node:child_process';
import { join } from 'node:path';
import { after, afterEach, before, describe, test } from 'node:test';
import { deferred, mapLimited } from '../../dist/domain/async.js';
import { firstRolloutView } from '../../dist/domain/rl/rollout-view.js';
import { Catalog } from '../../dist/storage/catalog/catalog.js';
import { FolderStore } from '../../dist/storage/stores/folder-store.js';
import { openConsole, withoutChromium } from '../support/browser.js';
import { startChatServer } from '../support/chat-server.js';
import { count, countingTask } from '../support/checkpoint-scenario.js';
import { askServer, commandLineOf, correctedTask, rollOutService } from '../support/inspection-scenario.js';
import { Local } from '../support/local.js';
import { allResults, rlClient } from '../support/rl.js';
import { until } from '../support/wait.js';

describe('the console', { skip: withoutChromium }, () => {
  let local;
  before(async () => (local = await Local.start()));
  afterEach(() => local.killAll());
  after(() => local?.destroy());
  const noVmIsLeft = () => until('no VM is left', () => local.vms().every(({ sandboxId }) => !sandboxId));

  test("a team's key shows that team's rollouts alone, and no hosts", async (t) => {
    const team = await local.addTeam('viewers');
    const plan = { tasks: [{ id: 't', instruction: '', verify: 'true' }], policy: { type: 'noop' }, groupSize: 1 };
    const other = await rlClient(await local.addTeam('others')).startRollout({ ...plan, name: 'not-ours' });
    await Promise.all([other, await rlClient(team).startRollout({ ...plan, name: 'our-own' })].map(allResults));
    const { page, press, sees } = await openConsole(t, team, 'rollouts', 1280, 'light');
    await sees('our-own');
    assert.equal(await page.getByText('not-ours').count(), 0);
    await page.goto(`${local.url}/#/rollout/${other.rolloutId}`);
    await sees(`Rollout ${other.rolloutId} was not found`);
    await press('link', 'Hosts');
    await sees("This needs an administrator's key");
  });

  for (const [width, colorScheme] of [
    [1280, 'light'],
    [390, 'dark'],
  ]) {
    test(`at ${width} pixels, after a restart and by keyboard alone, it explains and corrects a reward`, async (t) => {
      const name = `nightly-${width}`;
      await rollOutService(t, local, { name });
      await local.supervisor.kill('SIGINT');
      await local.up();
      const { page, tabTo, press, look, sees, fact } = await openConsole(t, local, 'rollouts', width, colorScheme);
      await sees(name);
      await look('rollouts');
      await press('link', name);
      await press('button', 'Measure');
      await sees(/[KM]iB of checkpoints/);
      await look('rollout');
      await press('link', 'g0m0');

      await press('button', 'Find where the reward changed');
      const changes = page.getByRole('list', { name: 'Changes of the reward' }).getByRole('listitem');
      await changes.first().waitFor({ timeout: 300_000 });
      assert.deepEqual(await changes.allTextContents(), ['Step 3: reward 0 → 1', 'Step 7: reward 1 → 0']);
      assert.equal(await page.title(), 'Episode of service · Coppice');
      assert.equal(
        await page.locator('[data-part="step 5"] .output').textContent(),
        'green \ufffd <b>bold</b>\nStep 99',
      );
      await look('episode');

      await press('button', 'Terminal, step 6');
      await page.locator('.xterm-rows', { hasText: 'step 6 ~/app $' }).waitFor();
      await page.keyboard.type(`echo $note $(${askServer}) $'\\303\\251'\n`);
      await page.locator('.xterm-rows', { hasText: 'remembered fixed é' }).waitFor();
      await look('terminal');
      assert.ok(await page.locator('.screen').evaluate((frame) => frame.scrollHeight <= frame.clientHeight));
      await page.keyboard.press('Shift+Tab');
      await press('button', 'Close');
      await page.locator('button[aria-label="Terminal, step 6"]:focus').waitFor();
      await noVmIsLeft();

      await press('button', 'Changed files, step 7');
      await page.getByRole('heading', { name: 'changed /home/user/app/status' }).waitFor();
      await look('diff');
      await page.keyboard.press('Escape');

      await press('button', 'Correct the tests…');
      await tabTo(page.getByLabel("Verifier's command"));
      await page.keyboard.press('Control+A');
      await page.keyboard.type(correctedTask.verify);
      await press('button', 'Regrade this task');
      await sees('Regraded 1 episode, and 1 changed');
      await look('regrade');
      await page.keyboard.press('Escape');
      await page.locator('[data-part^=earlier]', { hasText: /Earlier grade.*Reward0/ }).waitFor();
      assert.equal(await fact('Reward').textContent(), '1 completed');
      await sees('By other tests than the episode now has');
      await page.goBack();
      await page.getByRole('cell', { name: '1 was 0' }).waitFor();
    });
  }

  test('a selection is in the address, a resume keeps the time, and a narrow window keeps the graph', async (t) => {
    const { coppice } = commandLineOf(local);
    const root = (await coppice('sandbox', 'create', '--timeout', '7200')).trim();
    const { page, tabTo, press, look, sees, fact } = await openConsole(t, local, `tree/${root}`);
    const forking = deferred();
    await page.route('**/fork', (route) => forking.promise.then(() => route.continue()));
    await press('button', 'Fork');
    await sees(`Forking ${root}…`);
    forking.resolve();
    await sees('2 sandboxes, 2 alive');
    await tabTo(page.locator('.node.selected'));
    await page.keyboard.press('ArrowRight');
    const child = await page.locator('aside h2').textContent();
    assert.notEqual(child, root);
    await page.reload();
    await page.getByRole('heading', { name: child, exact: true }).waitFor();
    await press('link', 'Hosts');
    await sees('Snapshots that only this host has');
    await page.goBack();
    await page.getByRole('heading', { name: child, exact: true }).waitFor();
    assert.match(await fact('Checkpoint').textContent(), /^taken \d+ (s|min) ago, /);

    const hoursLeft = async (id) =>
      (Date.parse((await local.call('GET', `/sandboxes/${id}`)).endAt) - Date.now()) / 3600_000;
    await press('button', 'Pause');
    assert.match(await fact('Time left').textContent(), /^(2 h|1 h 5\d min), once it is resumed/);
    await page.locator('button:text("Resume"):focus').waitFor();
    await page.keyboard.press('Enter');
    assert.match(await fact('Ends').textContent(), /^in (2 h|1 h 5\d min).*\d:\d\d/);
    for (const wake of [
      ['resume', root],
      ['exec', root, 'true'],
    ]) {
      await coppice('sandbox', 'pause', root);
      await coppice('sandbox', ...wake);
    }
    for (const id of [root, child]) assert.equal(Math.round(2 * (await hoursLeft(id))), 4);

    // Or Chromium would drop requests whenever a sandbox is made.
    assert.doesNotMatch(execFileSync('ip', ['-6', 'address']).toString(), /fe80/);

    await page.getByLabel('Find').fill('nothing like it');
    await sees('No sandbox matches');
    for (const width of [1280, 768, 390]) {
      await page.setViewportSize({ width, height: 800 });
      const [graph, panel] = await Promise.all(['.canvas', 'aside'].map((part) => page.locator(part).boundingBox()));
      assert.ok(graph.width > 0.6 * width);
      assert.equal(panel.y >= graph.y + graph.height, width < 1280);
      await look('tree');
    }
    await page.goto(`${local.url}/console/`);
    await page.getByRole('heading', { name: 'Fork trees' }).waitFor();
  });

  test('a grade stands at its step, a close is no error, and what is empty says so', async (t) => {
    const episode = await rlClient(local).reset(countingTask);
    const { page, look, sees } = await openConsole(t, local, `episode/${episode.episodeId}`);
    await sees('No step has been taken yet.');
    for (const number of [1, 2]) await count(episode, number);
    await episode.grade();
    await count(episode, 3);
    await sees('The verifier printed nothing.');
    await page.getByRole('heading', { name: 'Step 3' }).waitFor();
    const headings = ['Set-up', 'User', 'Step 1', 'Step 2', 'Grade at step 2', 'Step 3'];
    assert.deepEqual(await page.locator('.story h2').allTextContents(), headings);
    const { coppice } = commandLineOf(local);
    assert.match(
      await coppice('episodes', 'show', episode.episodeId),
      /\nStep 2\n.*\n\nGrade at step 2.*\n.*nothing\.\n\nStep 3\n/,
    );
    await episode.close();
    await sees('not kept');
    assert.doesNotMatch(await page.locator('main').textContent(), /error|It was closed/i);
    await look('closed');
  });

  test('each episode of a group counts as it ends, can be opened live, and is a leaf of its tree', async (t) => {
    const gate = deferred();
    let seconds = 0;
    const model = await startChatServer(async ({ outputs }) => {
      if (outputs.length !== 1) return ['echo 1 >> log'][outputs.length];
      if (++seconds === 2) await gate.promise;
      return `echo ${seconds + 1} >> log`;
    });
    t.after(model.stop);
    const request = { tasks: [countingTask], policy: model.policy, groupSize: 3, concurrency: 1 };
    const rollout = await rlClient(local).startRollout({ ...request, tree: { branchAt: 'entropy' } });
    const { page, tabTo, press, look, sees, fact } = await openConsole(t, local, `rollout/${rollout.rolloutId}`);
    await page.getByRole('row', { name: /^g0m1 counting running/ }).waitFor({ timeout: 300_000 });
    await page.getByRole('row', { name: /^g0m0 counting 1 completed/ }).waitFor();
    await fact('Episodes').getByText('1 of 3').waitFor();
    await look('live');
    await press('link', 'g0m1');
    await sees('echo 1 >> log');
    gate.resolve();
    const results = await allResults(rollout);
    await press('link', 'Open the tree');
    await page.locator('.node', { hasText: 'g0m2 · reward' }).waitFor();
    const leaves = await page.locator('.node:not(.inner) text:first-of-type').allTextContents();
    assert.deepEqual(
      leaves.sort(),
      results.map(({ member, reward }) => `g0m${member} · reward ${reward}`),
    );
    await tabTo(page.locator('.node.selected'));
    await page.keyboard.press('ArrowLeft');
    await look('branches');
    await press('link', 'Read this step');
    await page.locator(`#step-${results[1].lineage[0].step}:focus`).waitFor();
  });

  test('of 10,000 episodes it sorts, filters and compares, and loads only a page', async (t) => {
    const { rl } = new Catalog(new FolderStore(join(local.dataDir, 'store')));
    const groups = [...Array(2500).keys()];
    const timings = { setupMs: 0, agentMs: 0, gradeMs: 0, totalMs: 0 };
    for (const [rolloutId, shift] of [
      ['large', 0],
      ['later', 1],
    ]) {
      const plan = { tasks: groups, groupSize: 4, concurrency: 1, policy: { type: 'oracle' }, episode: {} };
      const view = firstRolloutView(rolloutId, plan);
      const progress = { ...view.progress, finished: 10_000, groupsFinished: groups.length };
      await rl.rollouts.put(rolloutId, { ...view, state: 'completed', endedAt: view.createdAt, progress });
      const resultOf = (group, member) => ({
        task: `task-${group}`,
        group,
        member,
        episode: `${rolloutId}g${group}m${member}a1`,
        outcome: 'completed',
        reward: (group + shift) % 5 === 0 ? 0 : member % 2,
        rewards: null,
        error: null,
        trajectory: '',
        sandboxId: null,

        steps: 4 * group + member,
        attempts: 1,
        timings,
      });
      await mapLimited(groups, 16, (group) =>
        rl.groups.put(
          `${rolloutId}/${group}`,
          [0, 1, 2, 3].map((member) => resultOf(group, member)),
        ),
      );
    }
    const { page, tabTo, press, look, sees } = await openConsole(t, local, 'rollout/large');
    const sizes = [];
    page.on('response', (response) => sizes.push(Number(response.headers()['content-length'])));
    const firstRow = (name) =>
      page.locator('table[aria-label=Episodes] tbody tr:first-child a', { hasText: name }).waitFor();
    await sees('10,000 episodes');
    await press('button', 'Steps');
    await page.locator('[aria-sort=ascending]').waitFor();
    await page.keyboard.press('Enter');
    await firstRow('g2499m3');
    await press('button', 'Next');
    await firstRow('g2487m1');
    await press('button', '500 of 2,500 groups');
    await sees('2,000 episodes');
    await tabTo(page.getByLabel('Task or id'));
    await page.keyboard.type('TASK-249');
    await sees('8 episodes');
    await page.reload();
    await firstRow('g2495m3');
    await look('large');
    const waits = await page.evaluate(() =>
      performance
        .getEntriesByType('resource')
        .filter(({ name }) => name.includes('/episodes?'))
        .map(({ duration }) => Math.round(duration)),
    );
    t.diagnostic(`A page of the list took ${waits.join(', ')} ms`);
    assert.ok(Math.max(...sizes.filter(Boolean)) < 50_000);
    await page.getByLabel('Task or id').fill('nothing');
    await sees('No episode matches.');

    await press('button', 'Compare…');
    await page.getByRole('combobox', { name: 'Rollout' }).selectOption('later');
    await press('button', 'Compare');
    await sees('B is better at 500, worse at 500, and the same at 1500');
    await page.setViewportSize({ width: 390, height: 800 });
    await look('compare');
  });
});
