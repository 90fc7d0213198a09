/** One record of RL that is damaged or newer harms only what needs it. */
import assert from 'node:assert/strict';
import { rmSync } from 'node:fs';
import { test } from 'node:test';
import { episodeActivities } from '../../dist/activities/rl/episodes.js';
import { rolloutActivities } from '../../dist/activities/rl/rollouts.js';
import { Keys, sha256 } from '../../dist/domain/keys.js';
import { taskRequestSchema } from '../../dist/domain/rl/task.js';
import { Catalog } from '../../dist/storage/catalog/catalog.js';
import { targetOfName } from '../../dist/storage/catalog/templates.js';
import { collectGarbage } from '../../dist/storage/collection/collector.js';
import { FolderStore } from '../../dist/storage/stores/folder-store.js';
import { scratchFolder } from '../support/processes.js';

const keys = new Keys('s'.repeat(32));
const contents = { damaged: '{"format":1,"val', newer: '{"format":99,"value":{}}' };

async function open(t, content) {
  const home = scratchFolder();
  t.after(() => rmSync(home, { recursive: true }));
  const store = new FolderStore(home);
  const catalog = new Catalog(store);
  const machine = { cpuCount: 1, memoryMb: 128, diskMb: 1, platform: { driver: 'qemu', vmmVersion: '7', cpu: 'x' } };
  await catalog.templates.addBuild(targetOfName('base'), {
    buildId: crypto.randomUUID(),
    snapshot: { snapshotId: 's', hostId: 'gone', takenAt: 1 },
    machine,
    defaults: { user: 'user', workdir: '', environment: keys.seal({}) },
  });
  const addTask = (name, template = 'base') => {
    const request = { name, instruction: '', environment: { template }, verifier: { command: 'true' } };
    return catalog.rl.tasks.add(taskRequestSchema.parse(request), keys);
  };
  const spoil = (key) => store.put(key, Buffer.from(content));
  const activities = { ...rolloutActivities(catalog.rl), ...episodeActivities(catalog, keys, { timeScale: 1 }) };
  return { ...catalog, catalog, addTask, spoil, ...activities };
}

for (const [kind, content] of Object.entries(contents)) {
  test(`a ${kind} task or template fails its own set-up, and not its rollout`, async (t) => {
    const { addTask, spoil, checkRollout, keepRecipes, planTask, templates, store } = await open(t, content);
    const { templateId } = await templates.reserve(targetOfName('other'));
    const tasks = [await addTask('sound'), await addTask('spoilt'), await addTask('on a spoilt template', 'other')];
    await spoil(`rl/tasks/${tasks[1]}`);
    await spoil((await store.list('templates/')).find(({ key }) => key.endsWith(templateId)).key);
    assert.deepEqual((await checkRollout({ tasks, policy: { type: 'noop' } })).unbuilt, []);
    await keepRecipes(tasks);
    assert.equal((await planTask(tasks[0])).name, 'sound');
    for (const taskId of tasks.slice(1)) await assert.rejects(planTask(taskId), { type: 'Corrupt' });
  });

  test(`a ${kind} task or episode is published as an error that names it`, async (t) => {
    const { addTask, spoil, publishGroups, rl } = await open(t, content);
    const sound = await addTask('sound');
    const spoilt = await addTask('spoilt');
    await Promise.all([spoil(`rl/tasks/${spoilt}`), spoil('rl/episodes/e0')]);
    const groupOf = (taskId, group) => ({
      taskId,
      group,
      preparedId: `rg${group}`,
      error: 'Its set-up failed',
      members: [{ member: 0, episodeId: `e${group}`, attempts: 1 }],
    });
    const none = { outcome: 'infrastructure_error', reward: null };
    assert.deepEqual(await publishGroups('r', 0, [sound, spoilt].map(groupOf)), [none, none]);
    assert.match((await rl.groups.get('r/0'))[0].error, /rl\/episodes\/e0 is/);
    assert.equal((await rl.groups.get('r/1'))[0].task, spoilt);
  });

  test(`an episode whose group's hold is ${kind} sets its task up by itself`, async (t) => {
    const { addTask, spoil, openEpisode } = await open(t, content);
    await spoil('rl/holds/rg0');
    const rollout = { rolloutId: 'r', preparedId: 'rg0', policy: { type: 'noop' } };
    const { plan, prepared } = await openEpisode({ reset: { task: await addTask('sound') }, rollout });
    assert.deepEqual([plan.name, prepared], ['sound', undefined]);
  });

  test(`a ${kind} step or action is named, and a ${kind} baseline is found out again`, async (t) => {
    const { addTask, spoil, planTask, repeatStep, rl, store } = await open(t, content);
    await Promise.all([spoil('rl/steps/e/n-0'), spoil('rl/scratch/1-a')]);
    const path = { segments: [{ episodeId: 'e', generation: 0, from: 0, nonce: 'n' }], length: 1 };
    await assert.rejects(repeatStep(path, 0, 'ls'), { type: 'Corrupt', message: /rl\/steps\/e\/n-0/ });
    await assert.rejects(rl.readAction('1-a'), { type: 'Corrupt', message: /rl\/scratch\/1-a/ });

    const plan = await planTask(await addTask('sound'));
    const claim = (workflowId) => rl.baselines.claim(plan, workflowId, async () => true);
    await claim('first');
    await spoil((await store.list('rl/baselines/'))[0].key);
    assert.equal(await claim('second'), 'yours');
    await rl.baselines.settle(plan, 'second', 'reward');
    assert.equal(await claim('third'), kind === 'damaged' ? 'reward' : 'yours');
  });
}

test('a damaged task or system prompt is mended when it is next given', async (t) => {
  const { addTask, spoil, rl } = await open(t, contents.damaged);
  const taskId = await addTask('mended');
  const promptId = sha256('Be brief.');
  await Promise.all([spoil(`rl/tasks/${taskId}`), spoil(`rl/prompts/${promptId}`)]);
  assert.deepEqual([await addTask('mended'), await rl.addPrompt('Be brief.')], [taskId, promptId]);
  const story = await rl.storyOf({ view: { taskId, nextIndex: 0 }, segments: [], promptId });
  assert.equal(story.systemPrompt, 'Be brief.');
});

test('a damaged hold stops collection only while its episode or rollout is open, and a newer one stays', async (t) => {
  const { catalog, spoil, rl, store } = await open(t, contents.damaged);
  const collect = (...open) => collectGarbage(catalog, { graceMs: 0, isWorkflowOpen: async (id) => open.includes(id) });
  await Promise.all([spoil('rl/holds/e'), spoil('rl/holds/rg12')]);
  await assert.rejects(collect('episode-e', 'rollout-r'), /rl\/holds\//);
  assert.deepEqual((await rl.holds.ids()).sort(), ['e', 'rg12']);
  await assert.rejects(collect('rollout-r'), /rl\/holds\/rg12/);
  await collect();
  assert.deepEqual(await rl.holds.ids(), []);
  await store.put('rl/holds/new', Buffer.from(contents.newer));
  await assert.rejects(collect(), /rl\/holds\/new is from a newer release/);
});

test("the hold of a sandbox's steps keeps the newest whichever host writes last, and is known by its id if damaged", async (t) => {
  const { catalog, spoil, rl } = await open(t, contents.damaged);
  const collect = (...open) => collectGarbage(catalog, { graceMs: 0, isWorkflowOpen: async (id) => open.includes(id) });
  const taken = (epoch, first, length) => Array.from({ length }, (_, at) => `boxe${epoch}t${first + at}`);
  await rl.holdSteps('e', 'box', taken(2, 201, 5));
  await rl.holdSteps('e', 'box', taken(1, 1, 200));
  await collect('episode-e');
  assert.deepEqual((await rl.holds.get('e-box')).snapshotIds, [...taken(1, 6, 195), ...taken(2, 201, 5)]);
  await spoil('rl/holds/e-box');
  await assert.rejects(collect('episode-e'), /rl\/holds\/e-box/);
  await collect();
  assert.deepEqual(await rl.holds.ids(), []);
});

test('which checkpoints the store lacks is found without reading a manifest whole', async (t) => {
  const { findUnsaved, spoil, store } = await open(t, contents.damaged);
  await spoil('manifests/saved');
  const get = t.mock.method(store, 'get');
  assert.deepEqual(await findUnsaved(['lost', 'saved']), ['lost']);
  assert.equal(get.mock.callCount(), 0);
});
