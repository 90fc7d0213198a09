/** The CLI as a process, the console in a browser, and the monitors' ports. */
import assert from 'node:assert/strict';
import { execFileSync } from 'node:child_process';
import { randomBytes } from 'node:crypto';
import { mkdirSync, readFileSync, statSync, symlinkSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { after, afterEach, before, test } from 'node:test';
import { hostViewSchema, sandboxViewSchema, treeViewSchema } from '../../dist/domain/http/views.js';
import { Catalog } from '../../dist/storage/catalog/catalog.js';
import { FolderStore } from '../../dist/storage/stores/folder-store.js';
import { openPage, withoutChromium } from '../support/browser.js';
import { freePorts, Local } from '../support/local.js';
import { Child, coppiceCommand, repository, runToEnd } from '../support/processes.js';
import { allResults, rlClient } from '../support/rl.js';
import { until } from '../support/wait.js';

let local;
let monitorPort;
before(async () => {
  monitorPort = await freePorts(3);
  local = await Local.start({ COPPICE_MONITOR_PORT: String(monitorPort) });
});
afterEach(() => local.killAll());
after(() => local?.destroy());

const run = (...args) => runToEnd([...coppiceCommand, ...args], local.variables);
const withInput = (command) => new Child(command, local.variables, { stdio: 'pipe' });

async function coppice(...args) {
  const { status, stdout, stderr } = await run(...args);
  assert.equal(status, 0, stderr);
  return stdout.trim();
}

test('the CLI takes a sandbox through its life', async () => {
  const id = await coppice('sandbox', 'create', '-e', 'WORD=a b', '-m', 'note=\x1b[2Jhello');
  const failing = await run('sandbox', 'exec', id, 'echo "$WORD" | tee kept; echo oops >&2; exit 7');
  assert.deepEqual(failing, { status: 7, stdout: 'a b\n', stderr: 'oops\n' });
  assert.equal(await coppice('sandbox', 'exec', id, '--', 'printf', '%s|', '$(id)', '-x y'), '$(id)|-x y|');

  assert.equal(await coppice('sandbox', 'snapshot', id, '--name', 'good'), 'good:default');
  const piped = withInput([...coppiceCommand, 'sandbox', 'exec', '-i', id, 'cat > kept; kill -9 $$']);
  piped.process.stdin.end('changed');
  assert.equal((await piped.closed).status, 137);
  const [child] = JSON.parse(await coppice('sandbox', 'fork', id, '--json'));
  await coppice('sandbox', 'rollback', id, 'good');
  await coppice('sandbox', 'pause', child, '--wait', 'local');
  assert.match(
    await coppice('tree', child),
    new RegExp(`\n${id} +running +local-1 .*\n└─ ${child} +paused +local-1 +(local|durable)`),
  );
  assert.match(await coppice('sandbox', 'ls'), /note= \[2Jhello/);
  assert.match((await run('sandbox', 'fork', child)).stderr, /is paused\n`coppice sandbox resume`/);
  await coppice('sandbox', 'resume', child);
  assert.deepEqual(await Promise.all([id, child].map((each) => coppice('sandbox', 'exec', each, 'cat kept'))), [
    'a b',
    'changed',
  ]);

  assert.match((await run('snapshot', 'rm', 'base')).stderr, /no snapshot base/);
  assert.equal(JSON.parse(await coppice('snapshot', 'ls', '--json'))[0].sandboxId, id);
  await coppice('snapshot', 'rm', 'good');
  const removing = await run('sandbox', 'rm', 'nobody', id, child);
  assert.deepEqual([removing.status, removing.stdout], [1, `${id}\n${child}\n`]);
  assert.deepEqual([await local.call('GET', '/snapshots'), await local.call('GET', '/v2/sandboxes')], [[], []]);
});

test('cp carries files and folders both ways, and the shell is a real terminal', async () => {
  const { sandboxId: id } = await local.create();
  const here = (path) => join(local.dataDir, path);
  const bytes = randomBytes(300_000);
  mkdirSync(here("it's/inner"), { recursive: true });
  writeFileSync(here("it's/inner/$(x)"), bytes, { mode: 0o755 });
  await coppice('sandbox', 'cp', here("it's"), `${id}:`);
  await coppice('sandbox', 'cp', `${id}:it's`, here('back'));
  await coppice('sandbox', 'cp', `${id}:~/it's/inner/$(x)`, here('one'));
  assert.deepEqual([readFileSync(here('back/inner/$(x)')), readFileSync(here('one'))], [bytes, bytes]);
  assert.equal(statSync(here('back/inner/$(x)')).mode & 0o100, 0o100);
  assert.match((await run('sandbox', 'cp', `${id}:missing`, here('one'))).stderr, /missing.*no such file/);
  assert.deepEqual(readFileSync(here('one')), bytes);

  writeFileSync(here('private'), 'old', { mode: 0o600 });
  symlinkSync('private', here('link'));
  execFileSync('mkfifo', [here('pipe')]);
  const piped = runToEnd(['timeout', '120', 'wc', '-c', here('pipe')]);
  for (const name of ['link', 'pipe']) await coppice('sandbox', 'cp', `${id}:it's/inner/$(x)`, here(name));
  assert.deepEqual([readFileSync(here('private')), statSync(here('private')).mode & 0o777], [bytes, 0o600]);
  assert.deepEqual([parseInt((await piped).stdout), statSync(here('pipe')).isFIFO()], [bytes.length, true]);

  const shell = withInput([
    'python3',
    join(repository, 'test/support/terminal.py'),
    ...coppiceCommand,
    'sandbox',
    'shell',
    id,
  ]);
  const send = (order) => shell.process.stdin.write(`${JSON.stringify(order)}\n`);
  await shell.awaitOutput(/user@sandbox/);
  send([40, 123]);
  send('until [ "$(stty size)" = "40 123" ]; do sleep 0.2; done; sh -c \'echo size$((1+1)); exec sleep 600\'\r');
  await shell.awaitOutput(/size2/);
  send('\x03');
  await shell.awaitOutput(/size2[^]*user@sandbox/);
  send('exit $?\r');
  assert.equal((await shell.closed).status, 130);
});

test(
  'the console shows trees, hosts and rollouts, acts on a node, and keeps markup as text',
  { skip: withoutChromium },
  async (t) => {
    const markup = '<img src=x onerror=alert(1)><b>bold</b>';
    const { sandboxId } = await local.create({ metadata: { [markup]: markup } });
    const client = rlClient(local);
    const tasks = await client.addTasks([
      { id: markup, instruction: markup, solution: `echo '${markup}'`, verify: 'true' },
    ]);
    const rollout = await client.startRollout({ tasks, name: markup, policy: { type: 'oracle' } });

    const { page, errors } = await openPage(t);
    const click = (name) => page.getByRole('button', { name, exact: true }).click();
    const requireText = async (count) => {
      await page
        .getByText(markup)
        .nth(count - 1)
        .waitFor();
      assert.equal(await page.locator('main img, main b').count(), 0);
    };
    await page.goto(`${local.url}/console`);
    for (const key of ['e2b_wrong', local.options.apiKey]) {
      await page.getByLabel('API key').fill(key);
      await click('Open');
      if (key === 'e2b_wrong') await page.getByText('Invalid API key').waitFor();
    }
    await page.getByRole('link', { name: sandboxId }).click();
    await requireText(2);
    assert.equal(
      await page.getByText('Open in Temporal').getAttribute('href'),
      `http://127.0.0.1:${local.port + 2}/namespaces/default/workflows/sandbox-${sandboxId}`,
    );
    page.on('dialog', (dialog) => void (dialog.type() === 'confirm' ? dialog.accept() : errors.push('a script ran')));
    for (const [name, shown] of [
      ['Fork', '.running:not(.selected)'],
      ['Pause', '.paused.selected'],
      ['Resume', '.running.selected'],
      ['Kill', '.killed.selected'],
    ]) {
      await click(name);
      await page.locator(`.node${shown}`).waitFor();
    }
    await page.locator('.node', { hasText: 'running · local-1 · durable' }).waitFor();

    await page.getByRole('link', { name: 'Hosts' }).click();
    await page.getByRole('row', { name: /local-1 ready/ }).waitFor();
    await allResults(rollout);
    await page.getByRole('link', { name: 'Rollouts' }).click();
    await page.getByRole('link', { name: markup }).click();
    await page.getByRole('link', { name: 'g0m0' }).click();
    await page.getByRole('heading', { name: 'Step 1', exact: true }).waitFor();
    await requireText(3);
    await page.locator('dt:text("Sandbox") + dd a').click();
    await page.locator('.node', { hasText: 'reward 1' }).waitFor();

    // A thousand more descendants, which have ended, from the store as after Temporal has forgotten them.
    const { lineage } = new Catalog(new FolderStore(join(local.dataDir, 'store')));
    const { spec, status } = await lineage.find(sandboxId);
    for (let at = 1; at <= 1000; at++) {
      await lineage.add({
        spec: { ...spec, sandboxId: `n${at}`, parentId: at < 4 ? sandboxId : `n${at >> 2}`, metadata: {} },
        status,
      });
    }
    await page.goto(`${local.url}/console#/tree/${sandboxId}`);
    await page.getByText('1,002 sandboxes, 1 alive').waitFor();
    await page.getByLabel('Find').fill('n999');
    await page.locator('.node[data-id=n998]').click();
    await page.getByRole('heading', { name: 'n998' }).waitFor();
    assert.deepEqual([await page.locator('.node').count(), errors], [1002, []]);
  },
);

test('each role has metrics and probes, logs carry the sandbox, and answers fit their schemas', async () => {
  const sandbox = await local.create();
  await local.checkpoint(sandbox, 'local');
  process.kill(local.vms().find(({ sandboxId }) => sandboxId === sandbox.sandboxId).pid, 'SIGKILL');
  const record = await until('it has recovered', async () => {
    const seen = await local.record(sandbox);
    return seen.recoveryCount === 1 && seen.state === 'running' && seen;
  });
  sandboxViewSchema.strict().parse(record);
  treeViewSchema
    .strict()
    .parse(await local.call('GET', `/coppice/v1/sandboxes/${sandbox.sandboxId}/tree?details=true`));
  hostViewSchema.strict().parse((await local.call('GET', '/coppice/v1/hosts'))[0]);

  const wanted = [
    [/coppice_api_seconds_count\{.*operation="POST \/v2\/sandboxes",status="201".* [1-9]/],
    [/coppice_recoveries_total\{outcome="rolled_back".* 1\n/],
    [
      /coppice_stage_seconds_count\{.*stage="freeze".* [1-9]/,
      /coppice_cache_reads_total\{result="hit".* [1-9]/,
      /coppice_not_durable_bytes\{.*\} \d/,
    ],
  ];
  for (const [offset, patterns] of wanted.entries()) {
    const get = (path) => fetch(`http://127.0.0.1:${monitorPort + offset}${path}`);
    await until('it is ready', async () => (await get('/readyz')).ok && (await get('/livez')).ok);
    const metrics = await (await get('/metrics')).text();
    for (const pattern of patterns) assert.match(metrics, pattern);
  }
  assert.match(local.logs(), new RegExp(`"role":"host".*"sandboxId":"${sandbox.sandboxId}","activity":"startSandbox"`));

  const pid = local.pidOf('temporal');
  process.kill(pid, 'SIGSTOP');
  const { status } = await fetch(`http://127.0.0.1:${monitorPort + 1}/readyz`).finally(() =>
    process.kill(pid, 'SIGCONT'),
  );
  assert.equal(status, 503);
});
