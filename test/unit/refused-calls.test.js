/** A call that is refused changes nothing. The API, a control worker, Temporal and a folder store are real; no host is. */
import assert from 'node:assert/strict';
import { randomUUID } from 'node:crypto';
import { readdirSync, readFileSync, rmSync } from 'node:fs';
import { join, relative } from 'node:path';
import { test } from 'node:test';
import { createApp } from '../../dist/api/app.js';
import { createServices } from '../../dist/api/services.js';
import { readConfig } from '../../dist/domain/process/config.js';
import { CoppiceError } from '../../dist/domain/errors.js';
import { sha256 } from '../../dist/domain/keys.js';
import { createLogger } from '../../dist/domain/process/log.js';
import { Catalog } from '../../dist/storage/catalog/catalog.js';
import { targetOfName } from '../../dist/storage/catalog/templates.js';
import { FolderStore } from '../../dist/storage/stores/folder-store.js';
import { createTemporalClient } from '../../dist/workers/temporal-client.js';
import { RawBuild } from '../support/builds.js';
import { Client } from '../support/client.js';
import { Child, coppiceCommand, scratchFolder } from '../support/processes.js';
import { connectToNewTemporal } from '../support/temporal.js';
import { until } from '../support/wait.js';

const own = '/coppice/v1';
const task = { id: 't', instruction: 'x', verify: 'true' };
const wholeTask = { name: 't', instruction: '', environment: { template: 'base' }, verifier: { command: 'true' } };
const manyTags = Array.from({ length: 256 }, (_, at) => `tag${at}`);

async function startWithoutHosts(t) {
  const connection = await connectToNewTemporal(t);
  const folder = scratchFolder();
  const variables = {
    COPPICE_TEMPORAL_ADDRESS: connection.options.address,
    COPPICE_STORE: folder,
    COPPICE_SECRET: 's'.repeat(32),
    COPPICE_API_KEY: `e2b_${'0'.repeat(16)}`,
    COPPICE_QUEUE_SECONDS: '1',
  };
  const worker = new Child([...coppiceCommand, 'worker'], variables);
  const config = readConfig(variables);
  const store = new FolderStore(folder);
  const temporal = createTemporalClient(config);
  const services = createServices(config, temporal, new Catalog(store));
  const app = createApp(services, createLogger('test', 'error'));
  t.after(async () => {
    app.server.closeAllConnections();
    await Promise.all([worker.kill(), app.close(), temporal.connection.close()]);
    rmSync(folder, { recursive: true });
  });
  const api = new Client(await app.listen({ host: '127.0.0.1', port: 0 }), variables.COPPICE_API_KEY);
  await worker.awaitOutput(/"polling"/);
  // The worker's fill of the indexes would write to the store beside the calls that must not.
  await until('the empty store is indexed', () => services.catalog.indexes.areFilled());
  await temporal.workflow.getHandle('indexes').terminate();

  const addTemplate = (name, tags = ['default']) =>
    services.catalog.templates.addBuild(
      { ...targetOfName(name), tags },
      {
        buildId: randomUUID(),
        snapshot: { snapshotId: 's', hostId: 'gone', takenAt: 1 },
        machine: { cpuCount: 1, memoryMb: 128, diskMb: 1, platform: { driver: 'qemu', vmmVersion: '7', cpu: 'x' } },
        defaults: { user: 'user', workdir: '', environment: services.keys.seal({}) },
      },
    );
  const contents = () =>
    readdirSync(folder, { recursive: true, withFileTypes: true })
      .filter((entry) => entry.isFile())
      .map((entry) => join(entry.parentPath, entry.name))
      .filter((path) => !/^(locks|gc)\//.test(relative(folder, path)))
      .map((path) => `${relative(folder, path)} ${sha256(readFileSync(path))}`);
  return { ...services, temporal, api, store, addTemplate, contents };
}

test('refused calls', async (t) => {
  const { api, store, temporal, keys, workflows, addTemplate, contents } = await startWithoutHosts(t);
  await Promise.all([addTemplate('base'), addTemplate('full', manyTags)]);
  const { taskId } = await api.call('POST', `${own}/tasks`, wholeTask);
  const build = await RawBuild.request(api, 'built');
  const rollout = (policy) => ({ tasks: [taskId], policy });
  const chat = (more) => rollout({ type: 'chat', baseUrl: `${api.url}/no-model`, model: 'm', ...more });
  const deep = (body) => JSON.stringify(body).replace('"deep"', '['.repeat(50_000) + ']'.repeat(50_000));
  const manyVariables = { type: 'ENV', args: Array(70_000).fill(['a', '']).flat() };
  const key = { 'idempotency-key': 'key' };

  const refusals = {
    'half of a pair': [
      400,
      /^task\.template: .*surrogate/,
      'POST',
      `${own}/episodes`,
      { task: { ...task, template: '\ud800' } },
    ],
    'deep metadata': [
      400,
      /^task\.metadata.*100 deep/,
      'POST',
      `${own}/episodes`,
      deep({ task: { ...task, metadata: 'deep' } }),
    ],
    'deep parameters': [
      400,
      /^policy\.parameters.*100 deep/,
      'POST',
      `${own}/rollouts`,
      deep(chat({ parameters: { a: 'deep' } })),
    ],
    'a deep create with a key': [
      400,
      /^network.*100 deep/,
      'POST',
      '/sandboxes',
      deep({ templateID: 'base', network: { a: 'deep' } }),
      key,
    ],
    'a prompt that grows sixfold': [
      400,
      /systemPrompt.*as JSON/,
      'POST',
      `${own}/rollouts`,
      chat({ systemPrompt: '\x01'.repeat(60_000) }),
    ],
    'parameters that grow threefold': [
      400,
      /parameters.*as JSON/,
      'POST',
      `${own}/rollouts`,
      chat({ parameters: { a: '€'.repeat(60_000) } }),
    ],
    'steps that grow when sealed': [
      400,
      /once sealed/,
      'POST',
      `/v2${build.path}`,
      { fromTemplate: 'base', steps: [manyVariables] },
    ],
    'the same, deferred': [
      400,
      /once sealed/,
      'POST',
      `/v2${build.path}`,
      { fromTemplate: 'base', steps: [manyVariables], deferred: true },
    ],
    'a million wrong tokens': [
      400,
      /^promptTokenIds: must be a list/,
      'POST',
      `${own}/episodes/a/steps`,
      { index: 0, promptTokenIds: Array(1e6).fill(-1) },
    ],
    'an episode of no template': [
      404,
      /'absent' not found/,
      'POST',
      `${own}/episodes`,
      { task: { ...task, template: 'absent' } },
    ],
    'a large step of no episode': [
      404,
      /not found/,
      'POST',
      `${own}/episodes/a/steps`,
      { index: 0, message: 'x'.repeat(20_000) },
    ],
    'a task with missing files': [
      400,
      /No files/,
      'POST',
      `${own}/tasks`,
      { ...wholeTask, solution: { command: '', files: '0'.repeat(64) } },
    ],
    'files that are no archive': [400, /tar archive/, 'POST', `${own}/task-files`, 'x'.repeat(2000)],
    'an oracle with no solution': [400, /no solution/, 'POST', `${own}/rollouts`, rollout({ type: 'oracle' })],
    'a rollout with a bad key': [
      400,
      /Idempotency-Key/,
      'POST',
      `${own}/rollouts`,
      rollout({ type: 'noop' }),
      { 'idempotency-key': 'a b' },
    ],
    'a build with one bad tag': [400, /Invalid tag/, 'POST', '/v3/templates', { name: 'new', tags: ['good', 'b d'] }],
    'a build for a full template': [400, /at most 256 tags/, 'POST', '/v3/templates', { name: 'full:more' }],
    'a snapshot for a full template': [
      400,
      /at most 256 tags/,
      'POST',
      '/sandboxes/a/snapshots',
      { name: 'full:more' },
    ],
    'too many tags': [400, /at most 256 tags/, 'POST', '/templates/tags', { target: 'base', tags: manyTags }],
    'removing the default tag too': [
      400,
      /cannot be removed/,
      'DELETE',
      '/templates/tags',
      { name: 'full', tags: ['tag0', 'default'] },
    ],
    'deleting a tag that is not there': [404, /not found/, 'DELETE', '/templates/base:absent'],
    'a recipe with no upload': [
      400,
      /needs an upload/,
      'POST',
      `/v2${build.path}`,
      { fromTemplate: 'base', steps: [{ type: 'COPY', args: ['a', 'b'], filesHash: 'h' }] },
    ],
    'an upload with no proof': [403, /not valid/, 'PUT', `/templates/${build.templateID}/files/h`, 'x'],
    'an empty upload': [400, /empty/, 'PUT', (await build.link('h')).url.slice(api.url.length)],
    'a bad body and a malformed id, where the id comes first': [
      404,
      /BAD was not found/,
      'POST',
      '/sandboxes/BAD/connect',
      { timeout: -1 },
    ],
    'the same, where the body comes first': [400, /^memory: /, 'POST', '/sandboxes/BAD/pause?wait=x', { memory: 1 }],
    'a malformed id, ahead of a bad wait': [404, /BAD was not found/, 'POST', '/sandboxes/BAD/pause?wait=x'],
    'a pause with a bad wait': [400, /^wait: /, 'POST', '/sandboxes/a/pause?wait=x'],
    'a snapshot with a bad wait': [400, /^wait: /, 'POST', '/sandboxes/a/snapshots?wait=x'],
    'a bad recipe of no build': [404, /no build/, 'POST', '/v2/templates/built/builds/absent', { steps: 1 }],
    'a bad deferral of a bad recipe': [400, /^deferred: [^;]*$/, 'POST', `/v2${build.path}`, { deferred: 1, steps: 1 }],
    'a bad query of no episode': [404, /not found/, 'GET', `${own}/episodes/a/trajectory?prompts=x`],
    'a bad page of rollouts': [400, /^limit: /, 'GET', `${own}/rollouts?limit=0`],
    'a retention that is absent, and not null': [
      400,
      /^body\.pausedRetentionSeconds: /,
      'PUT',
      '/sandboxes/a/paused-retention',
      {},
    ],
    'one bad network rule': [400, /denyOut\.1/, 'PUT', '/sandboxes/a/network', { denyOut: ['192.0.2.1', 'x'] }],
  };
  for (const [name, [status, message, ...call]] of Object.entries(refusals)) {
    await t.test(`${name}: no write, no workflow, no update`, async (t) => {
      const before = contents();
      const calls = [
        t.mock.method(temporal.workflow, 'start'),
        t.mock.method(workflows, 'create'),
        t.mock.method(workflows, 'update'),
      ];
      const answer = await api.request(...call);
      assert.equal(answer.status, status, answer.body?.message);
      assert.match(answer.body.message, message);
      assert.deepEqual(contents(), before);
      assert.deepEqual(
        calls.map(({ mock }) => mock.callCount()),
        [0, 0, 0],
      );
    });
  }

  const episodeId = keys.digest('key key');
  await t.test('an episode that found no room has not used its key up', async () => {
    const runIds = new Set();
    for (const maxSteps of [1, 1, 2]) {
      // Its metadata would be too large for Temporal.
      const body = JSON.stringify({ task: { ...task, metadata: 'many' }, maxSteps }).replace(
        '"many"',
        `[${'1e20,'.repeat(150_000)}0]`,
      );
      const answer = await api.request('POST', `${own}/episodes`, body, key);
      assert.equal(answer.status, 503, answer.body.message);
      runIds.add((await temporal.workflow.getHandle(`episode-${episodeId}`).describe()).runId);
    }
    assert.equal(runIds.size, 3);
  });

  await t.test('a large step that is refused leaves no action behind', async () => {
    const before = contents();
    const step = { index: 0, message: `${'x'.repeat(20_000)}\ud83d` };
    assert.equal((await api.request('POST', `${own}/episodes/${episodeId}/steps`, step)).status, 409);
    assert.deepEqual(contents(), before);
  });

  await t.test('an episode with no key is closed when its caller leaves', async (t) => {
    const leaving = new AbortController();
    const start = temporal.workflow.start.bind(temporal.workflow);
    let handle;
    t.mock.method(temporal.workflow, 'start', async (...call) => {
      leaving.abort();
      handle = await start(...call);
      return handle;
    });
    const request = { method: 'POST', headers: { 'x-api-key': api.options.apiKey }, body: JSON.stringify({ task }) };
    await assert.rejects(fetch(`${api.url}${own}/episodes`, { ...request, signal: leaving.signal }));
    await until('it has started', () => handle);
    assert.equal((await handle.result()).reason, 'It was closed');
  });

  const failWrites = (t, prefix) => {
    const put = store.put.bind(store);
    t.mock.method(store, 'put', (name, data) =>
      name.startsWith(prefix) ? Promise.reject(new CoppiceError('Unavailable', 'The store is away')) : put(name, data),
    );
  };

  await t.test('a build that cannot be recorded leaves no template', async (t) => {
    failWrites(t, 'builds/');
    assert.equal((await api.request('POST', '/v3/templates', { name: 'unrecorded' })).status, 503);
    assert.equal((await api.request('GET', '/v2/templates/unrecorded')).status, 404);
  });

  await t.test('a build or a rollout that has started is not answered as refused', async (t) => {
    const fresh = await RawBuild.request(api, 'built');
    failWrites(t, '');
    assert.equal((await fresh.start({ fromTemplate: 'base' })).status, 504);
    assert.equal((await api.request('POST', `${own}/rollouts`, rollout({ type: 'noop' }))).status, 201);
  });
});
