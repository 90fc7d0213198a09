/** What users stored with an earlier release must open in this one. These fixtures are never regenerated. */
import assert from 'node:assert/strict';
import { execFileSync } from 'node:child_process';
import { readdirSync, readFileSync, rmSync } from 'node:fs';
import { readFile } from 'node:fs/promises';
import { join } from 'node:path';
import { test } from 'node:test';
import { gunzipSync } from 'node:zlib';
import { DefaultLogger, Runtime, Worker } from '@temporalio/worker';
import { Keys, sha256 } from '../../dist/domain/keys.js';
import { episodeLifecycle } from '../../dist/domain/rl/episode-states.js';
import { rolloutLifecycle } from '../../dist/domain/rl/rollout-states.js';
import { sandboxLifecycle } from '../../dist/domain/sandbox/states.js';
import { Catalog } from '../../dist/storage/catalog/catalog.js';
import { FolderStore } from '../../dist/storage/stores/folder-store.js';
import { workflowBundlePath } from '../../dist/workers/control.js';
import { BareDisks } from '../support/bare-disks.js';
import { repository, scratchFolder } from '../support/processes.js';

const fixtures = join(repository, 'test/fixtures');

test('recorded workflow histories replay', async (t) => {
  Runtime.install({ logger: new DefaultLogger('ERROR') });
  const names = readdirSync(join(fixtures, 'histories'));
  const histories = names.map((name) => JSON.parse(gunzipSync(readFileSync(join(fixtures, 'histories', name)))));
  const covered = new Set(histories.flatMap(({ features }) => features));
  for (const path of [
    ...['started', 'connect', 'pause', 'snapshot', 'fork', 'rollback', 'move', 'kill', 'vmMissing', 'hostLost'],
    ...['setNetwork', 'buildStep', 'moveSandboxesOff', 'step', 'branch', 'grade', 'askModel', 'publishGroups'],
    ...['claimBuild', 'giveUpBuild', 'claimBaseline', 'sandboxResumed', 'findUnsaved'],
    ...['serveAgent', 'awaitModel', 'chooseStarts'],
    ...['keepEpisode', 'prepareTerminal', 'findChanges', 'recordRegrade', 'planRegrade'],
    ...['advance', 'beginSubtask', 'surveyTask'],
    ...['look', 'surveyFleet', 'takeTurns', 'windowNews', 'planWindow', 'advanceCollection', 'bootAgain'],
  ]) {
    assert.ok(covered.has(path), `no history has ${path}`);
  }
  const outcomes = [];
  const transitions = [];
  const events = {
    recovery: { fn() {} },
    retry: { fn() {} },
    transition: { fn: (_workflow, change) => transitions.push(change), callDuringReplay: true },
  };
  for await (const { error } of Worker.runReplayHistories(
    { workflowBundle: { codePath: workflowBundlePath }, sinks: { events } },
    histories,
  )) {
    outcomes.push(`${names[outcomes.length]}: ${error?.message ?? 'ok'}`);
  }
  assert.deepEqual(
    outcomes,
    names.map((name) => `${name}: ok`),
  );
  t.diagnostic(`${names.length} histories`);

  await t.test('and make only transitions that the tables of states have', () => {
    assert.deepEqual(
      transitions.filter(({ isInTable }) => !isInTable),
      [],
    );
  });

  await t.test('and make every one of them', () => {
    const made = new Set(transitions.map(({ lifecycle, event }) => `${lifecycle} ${event}`));
    const listed = [sandboxLifecycle, episodeLifecycle, rolloutLifecycle].flatMap((lifecycle) =>
      Object.keys(lifecycle.transitions).map((event) => `${lifecycle.name} ${event}`),
    );
    assert.deepEqual(
      listed.filter((transition) => !made.has(transition)),
      [],
    );
  });
});

test('a data folder of format 1 opens: on its own host, and from its store on another', async (t) => {
  const folder = scratchFolder();
  execFileSync('tar', ['--extract', '--file', join(fixtures, 'data-format-1.tar.gz'), '--directory', folder]);
  const expected = JSON.parse(readFileSync(join(folder, 'expected.json'), 'utf8'));
  const store = new FolderStore(join(folder, 'store'));
  const home = await BareDisks.start(store);
  const away = await BareDisks.start(store);
  t.after(async () => {
    for (const { host } of [home, away]) await host.destroy();
    rmSync(folder, { recursive: true });
  });
  execFileSync('cp', [
    '-r',
    ...['layers', 'snapshots', 'pins'].map((name) => join(folder, 'host', name)),
    home.host.paths.home,
  ]);
  await home.restartDaemon();

  const digestOn = async (host, snapshotId) => sha256(await readFile((await host.open(snapshotId)).file));
  const { templates, checkpoints } = new Catalog(store);
  const { build } = await templates.resolve('kept');
  assert.equal(await digestOn(home, expected.localId), expected.localDigest);
  assert.equal(await digestOn(away, build.snapshot.snapshotId), expected.durableDigest);
  assert.deepEqual(await checkpoints.get('box'), build.snapshot);
  assert.deepEqual(new Keys(expected.secret).unseal(build.defaults.environment), { WORD: 'sealed' });
});
