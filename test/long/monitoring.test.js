/** A real Prometheus scrapes a cluster that works, and then has some trouble. The same cluster sends traces. */
import assert from 'node:assert/strict';
import { once } from 'node:events';
import { readFileSync, writeFileSync } from 'node:fs';
import { createServer } from 'node:http';
import { join } from 'node:path';
import { json } from 'node:stream/consumers';
import { after, before, describe, test } from 'node:test';
import { parse, stringify } from 'yaml';
import { sh } from '../support/client.js';
import { freePorts, Local } from '../support/local.js';
import { alerts, monitoringFile, panels, prometheusProgram } from '../support/monitoring.js';
import { Child } from '../support/processes.js';
import { S3 } from '../support/s3.js';
import { findSeaweed, withoutSeaweed } from '../support/tools.js';
import { until } from '../support/wait.js';

/** Retries and waits at the start count for some minutes, and this machine's disk may really be filling. */
const mayBePending = ['CoppiceWorkKeepsFailing', 'CoppiceDiskFillingUp', 'CoppiceWorkersFallingBehind'];

describe('a monitored cluster', { skip: !findSeaweed() && withoutSeaweed }, () => {
  const spans = [];
  const collector = createServer(async (request, response) => {
    for (const { resource, scopeSpans } of (await json(request)).resourceSpans) {
      const service = resource.attributes.find(({ key }) => key === 'service.name').value.stringValue;
      spans.push(...scopeSpans.flatMap((scope) => scope.spans).map((span) => ({ ...span, service })));
    }
    response.end('{}');
  });
  let s3;
  let local;
  let prometheus;
  let port;

  before(async () => {
    await once(collector.listen(0, '127.0.0.1'), 'listening');
    port = await freePorts(4);
    s3 = await S3.start();
    local = await Local.start({
      ...s3.variables,
      COPPICE_MONITOR_PORT: port + 1,
      COPPICE_TRACES_URL: `http://127.0.0.1:${collector.address().port}/v1/traces`,
    });
    const config = parse(readFileSync(monitoringFile('prometheus.yaml'), 'utf8'));
    config.global = { scrape_interval: '2s', evaluation_interval: '2s' };
    config.rule_files = config.rule_files.map(monitoringFile);
    config.scrape_configs[0].static_configs[0].targets = [1, 2, 3].map((at) => `127.0.0.1:${port + at}`);
    writeFileSync(join(local.dataDir, 'prometheus.yml'), stringify(config));
    const flags = [
      '--config.file=prometheus.yml',
      '--storage.tsdb.path=series',
      `--web.listen-address=127.0.0.1:${port}`,
    ];
    prometheus = new Child([prometheusProgram, ...flags], {}, { cwd: local.dataDir });
    await prometheus.awaitOutput(/Server is ready/);
  });
  after(async () => {
    await prometheus?.kill();
    await local?.destroy();
    await s3?.stop();
    collector.close().closeAllConnections();
  });

  async function ask(path, query) {
    const answer = await (await fetch(`http://127.0.0.1:${port}/api/v1/${path}?${new URLSearchParams(query)}`)).json();
    assert.equal(answer.status, 'success', answer.error);
    return answer.data;
  }
  const seriesOf = async (query) => (await ask('query', { query })).result.map(({ metric }) => metric);
  const alertsNow = async () => (await ask('alerts')).alerts.map(({ labels }) => labels.alertname);

  test("a caller's trace goes from the API through Temporal to the host's stages", async () => {
    const callInTrace = async (digit, path, body) => {
      const traceId = digit.repeat(32);
      const answer = await local.call('POST', path, body, { traceparent: `00-${traceId}-${'1'.repeat(16)}-01` });
      const parentOf = (span) => spans.find(({ spanId }) => spanId === span.parentSpanId);
      const pathTo = (span) => (span ? [...pathTo(parentOf(span)), `${span.service} ${span.name}`] : []);
      return {
        answer,
        paths: () => spans.filter((span) => span.traceId === traceId).map((span) => pathTo(span).join(' > ')),
      };
    };
    const secret = 'not for the collector';
    const create = await callInTrace('a', '/v2/sandboxes', {
      templateID: 'base',
      envVars: { A: secret },
      metadata: { secret },
    });
    const { sandboxID } = create.answer;
    // At once, so that each activity must find its own call.
    const [fork, checkpoint] = await Promise.all([
      callInTrace('b', `/sandboxes/${sandboxID}/fork`, {}),
      callInTrace('c', `/coppice/v1/sandboxes/${sandboxID}/checkpoint`),
    ]);
    const expected = [
      [create, /^coppice-api POST \/v2\/sandboxes > coppice-host startSandbox > coppice-host wake$/],
      [fork, /^coppice-api POST \/sandboxes\/:id\/fork > coppice-host \w+ > coppice-host wake$/],
      [checkpoint, /^coppice-api POST .*checkpoint > coppice-host \w+ > coppice-host freeze$/],
    ];
    for (const [{ paths }, pattern] of expected) {
      await until(
        'its spans arrive',
        () =>
          assert.ok(
            paths().some((path) => pattern.test(path)),
            paths().join('\n'),
          ) ?? true,
        30_000,
      );
    }
    assert.ok(!JSON.stringify(spans).includes(secret));
  });

  test('no alert is pending while all is well, and trouble sets them off', async () => {
    await until(
      'it has been scraped',
      async () => (await seriesOf('coppice_hosts or coppice_lease_held')).length === 5,
    );
    await until(
      'all is well',
      async () =>
        assert.deepEqual(
          (await alertsNow()).filter((name) => !mayBePending.includes(name)),
          [],
        ) ?? true,
    );

    const sandbox = await local.create();
    await sh(sandbox, 'true');
    s3.denied = '/packs/';
    await local.checkpoint(sandbox, 'local');
    await until('uploads fail', async () => (await alertsNow()).includes('CoppiceTransfersFailing'));
    s3.denied = undefined;

    const unsaved = await local.create();
    local.killVmm(local.vms().find(({ sandboxId }) => sandboxId === unsaved.sandboxId));
    await until('a sandbox is lost', async () => (await alertsNow()).includes('CoppiceSandboxLost'));

    s3.tamper = ({ url }, body) => (url.includes('/hosts/reports/') ? Buffer.alloc(body.length, '{') : undefined);
    await until('a record is damaged', async () => (await alertsNow()).includes('CoppiceUnreadableRecord'));
    s3.tamper = undefined;

    s3.mode = 'down';
    await local.request('POST', '/v2/sandboxes', { templateID: 'unknown' });
    await until('the store is down', async () => (await alertsNow()).includes('CoppiceStoreUnreachable'));
    await until(
      'work is tried again',
      async () => (await seriesOf('increase(coppice_retries_total[1m]) > 0')).length > 0,
    );
    s3.mode = 'up';
  });

  test('every metric and label that an alert or a panel names exists, and every panel has data', async () => {
    const queries = panels.flatMap(({ targets }) =>
      targets.map(({ expr }) => expr.replaceAll('$__rate_interval', '10m')),
    );
    for (const expression of [...alerts.map(({ expr }) => expr), ...queries]) {
      const labels = [...expression.matchAll(/by \(([^)]*)\)|(\w+)!?=/g)].flatMap(([, list, one]) =>
        (list ?? one).split(', '),
      );
      for (const [name] of expression.matchAll(/\b(coppice_\w+|up)\b/g)) {
        const [series] = await until(
          `there is ${name}`,
          () => seriesOf(name).then((all) => all.length > 0 && all),
          20_000,
        );
        assert.deepEqual(
          labels.filter((label) => !(label in series)),
          [],
          expression,
        );
      }
    }
    for (const query of queries) assert.notDeepEqual(await seriesOf(query), [], query);
    const [{ rules }] = (await ask('rules')).groups;
    assert.deepEqual(
      rules.map(({ health }) => health),
      alerts.map(() => 'ok'),
    );
  });
});
