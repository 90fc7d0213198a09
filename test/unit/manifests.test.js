import assert from 'node:assert/strict';
import { readFileSync, rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { test } from 'node:test';
import { parse, parseAllDocuments } from 'yaml';
import { repository, runToEnd, scratchFolder } from '../support/processes.js';

const read = (path) => readFileSync(join(repository, path), 'utf8');
const objectsOf = (name) => parseAllDocuments(read(`infra/kubernetes/${name}.yaml`)).map((each) => each.toJS());
const podOf = (name, wanted) => objectsOf(name).find(({ kind }) => kind === wanted).spec.template.spec;
const variablesOf = ({ env }) => Object.fromEntries(env.map(({ name, value }) => [name, value]));
const { services } = parse(read('infra/compose/compose.yaml'), { merge: true });

test("a host's pod is never evicted, may use a tainted node, and refuses to emulate", () => {
  const { priorityClassName, tolerations, containers } = podOf('hosts', 'DaemonSet');
  assert.equal(priorityClassName, 'system-node-critical');
  assert.ok(tolerations.some(({ key }) => key === 'coppice-host'));
  assert.deepEqual(Object.keys(containers[0].resources), ['requests']);
  assert.deepEqual(Object.keys(containers[0].resources.requests), ['cpu', 'memory']);
  assert.equal(variablesOf(containers[0]).COPPICE_VMM, 'firecracker');
});

test("Temporal is the plain server, with its shards set, after its own release's schema", () => {
  const { containers, initContainers } = podOf('temporal', 'Deployment');
  const [, release] = /^temporalio\/server:([\d.]+)$/.exec(containers[0].image) ?? assert.fail(containers[0].image);
  assert.equal(services.temporal.image, containers[0].image);
  for (const variables of [variablesOf(containers[0]), services.temporal.environment]) {
    assert.equal(variables.NUM_HISTORY_SHARDS, '512');
  }
  for (const [step, ...jobs] of [
    ['schema', initContainers[0], services['temporal-schema']],
    ['namespace', podOf('temporal', 'Job').containers[0], services['temporal-namespace']],
  ]) {
    for (const { image, entrypoint = [], command } of jobs) {
      const expected = [`temporalio/admin-tools:${release}`, 'sh', '/etc/coppice/temporal-setup.sh', step];
      assert.deepEqual([image, ...entrypoint, ...command], expected);
    }
  }
  assert.equal(services.temporal.depends_on['temporal-schema'].condition, 'service_completed_successfully');
  const [{ configMapGenerator }] = objectsOf('kustomization');
  assert.ok(configMapGenerator.some(({ files }) => files?.includes('temporal-setup.sh')));
});

test("the schema's job updates both databases, stops at a failure, and has no password in a command line", async (t) => {
  const folder = scratchFolder();
  t.after(() => rmSync(folder, { recursive: true }));
  const tool = '#!/bin/sh\necho "$SQL_USER@$SQL_HOST $*"\n[ "$SQL_PASSWORD" = marked ] && [ "$3" != "$FAILING" ]\n';
  writeFileSync(join(folder, 'temporal-sql-tool'), tool, { mode: 0o755 });
  const runJob = (FAILING) =>
    runToEnd(['sh', join(repository, 'infra/kubernetes/temporal-setup.sh'), 'schema'], {
      ...services['temporal-schema'].environment,
      POSTGRES_PWD: 'marked',
      PATH: `${folder}:${process.env.PATH}`,
      FAILING,
    });
  const { status, stdout } = await runJob('create-database');
  assert.equal(status, 0);
  assert.doesNotMatch(stdout, /marked/);
  assert.match(stdout, /^temporal@postgres --database temporal update-schema .*\/temporal\/versioned$/m);
  assert.match(stdout, /^temporal@postgres --database temporal_visibility update-schema .*\/visibility\/versioned$/m);
  assert.equal((await runJob('update-schema')).status, 1);
});

test('an installed package gets the releases that were tested', () => {
  const [manifest, lock] = ['package.json', 'package-lock.json'].map((name) => JSON.parse(read(name)));
  for (const [name, range] of Object.entries(manifest.dependencies)) {
    if (!name.startsWith('@types/')) assert.equal(range, lock.packages[`node_modules/${name}`].version, name);
  }
  const parts = (pattern) => Object.entries(lock.packages).filter(([path]) => pattern.test(path));
  assert.equal(new Set(parts(/@temporalio\/[^/]+$/).map(([, { version }]) => version)).size, 1);
  assert.deepEqual(new Set(parts(/@(aws-sdk|smithy)\//).map(([, { inBundle }]) => inBundle)), new Set([true]));
});
