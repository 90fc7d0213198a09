/** Settings and the OpenAPI document, which need no server. */
import assert from 'node:assert/strict';
import { once } from 'node:events';
import { readFileSync, rmSync, writeFileSync } from 'node:fs';
import { createServer } from 'node:http';
import { join } from 'node:path';
import { after, test } from 'node:test';
import { Validator } from '@seriousme/openapi-schema-validator';
import { parse } from 'yaml';
import { configKeys, variableFor } from '../../dist/domain/process/config.js';
import { temporalSettings } from '../../dist/infra/temporal-dev-server.js';
import { coppiceCommand, repository, runToEnd, scratchFolder } from '../support/processes.js';
import { openApiDocument, registeredRoutes } from '../support/routes.js';

const scratch = scratchFolder();
after(() => rmSync(scratch, { recursive: true }));
const read = (path) => readFileSync(join(repository, path), 'utf8');

test('the OpenAPI document is valid, and has exactly the routes that are served', async () => {
  const document = JSON.parse(JSON.stringify(await openApiDocument()));
  assert.deepEqual(await new Validator().validate(document), { valid: true });
  const documented = Object.entries(document.paths).flatMap(([path, methods]) =>
    Object.keys(methods).map((method) => `${method.toUpperCase()} ${path.replace(/\{\w+\}/g, ':')}`),
  );
  const served = (await registeredRoutes())
    .filter(([method, path]) => method !== 'HEAD' && !/^\/($|console)/.test(path))
    .map(([method, path]) => `${method} ${path.replace(/:\w+/g, ':')}`);
  assert.deepEqual(documented.sort(), served.sort());
});

test('a flag beats a variable and a variable the file, and a bad setting is refused by name', async () => {
  const file = join(scratch, 'coppice.toml');
  const env = async (toml, variables, ...flags) => {
    writeFileSync(file, `\ufeffdata_dir = "data"\r\n${toml}`);
    const { stdout, stderr } = await runToEnd([...coppiceCommand, 'env', '--config', file, ...flags], variables);
    return /E2B_API_URL=\S+:(\d+)/.exec(stdout)?.[1] ?? stderr;
  };
  assert.equal(await env('port = 1001'), '1001');
  assert.equal(JSON.parse(readFileSync(join(scratch, 'data/secrets.json'))).format, 1);
  assert.equal(await env('port = 1001', { COPPICE_PORT: '1002' }), '1002');
  assert.equal(await env('port = 1001', { COPPICE_PORT: '1002' }, '--port', '1003'), '1003');
  assert.match(await env('cache_mib = 5'), /unknown setting 'cache_mib'. Did you mean cache_mb\?/);
  assert.match(await env('hosts = 99'), /hosts in .*coppice.toml: must be a whole number from 1 to 16/);
  assert.match(await env('', { COPPICE_PROT: '1' }), /COPPICE_PROT is not a setting. Did you mean COPPICE_PORT\?/);
  assert.match(await env('', {}, '--port', 'http'), /--port: must be a whole number/);
});

test('--port and --data-dir pick the local server, whatever the E2B variables name', async (t) => {
  const calls = [];
  const [shared, own] = await Promise.all(
    ['shared', 'own'].map(async (name) => {
      const server = createServer(({ headers }, response) => {
        calls.push([name, headers['x-api-key'] === 'e2b_shared']);
        response.setHeader('content-type', 'application/json').end('[]');
      }).listen(0, '127.0.0.1');
      t.after(() => server.close());
      await once(server, 'listening');
      return server.address().port;
    }),
  );
  const variables = {
    E2B_API_URL: `http://localhost:${shared}`,
    E2B_API_KEY: 'e2b_shared',
    COPPICE_DATA_DIR: join(scratch, 'own'),
    COPPICE_PORT: String(own),
  };
  for (const flags of [[], ['--port', shared], ['--port', own], ['--data-dir', join(scratch, 'own')]]) {
    await runToEnd([...coppiceCommand, 'template', 'ls', ...flags], variables);
  }
  assert.deepEqual(calls, [
    ['shared', true],
    ['shared', true],
    ['own', false],
    ['own', false],
  ]);
});

test("the manual has every setting, and each deployment has Temporal's", () => {
  const manual = read('docs/configuration.md');
  assert.deepEqual(
    configKeys.filter((key) => !manual.includes(`\`${variableFor(key).slice('COPPICE_'.length)}\``)),
    [],
  );
  const inYaml = Object.entries(parse(read('infra/kubernetes/temporal-settings.yaml'))).map(([key, [{ value }]]) => [
    key,
    value,
  ]);
  const inUnit = [
    ...read('infra/systemd/coppice-temporal.service').matchAll(/--dynamic-config-value '?([\w.]+)=([^\s']+)/g),
  ];
  assert.deepEqual(Object.fromEntries(inYaml), temporalSettings);
  assert.deepEqual(Object.fromEntries(inUnit.map(([, key, value]) => [key, JSON.parse(value)])), temporalSettings);
});
