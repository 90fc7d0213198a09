/** Each alert fires on an hour of its trouble, and not on an hour without. monitoring.test.js checks that the series exist. */
import assert from 'node:assert/strict';
import { rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { test } from 'node:test';
import { stringify } from 'yaml';
import { alerts, monitoringFile, promtool } from '../support/monitoring.js';
import { scratchFolder } from '../support/processes.js';

const steady = (value) => `${value}+0x60`;
const rising = (step, from = 0) => `${from}+${step}x60`;

/** By alert and series: a value a minute when all is well, and in trouble. */
const cases = {
  ProcessDown: { 'up{job="coppice"}': [steady(1), steady(0)] },
  NotReady: { 'coppice_ready{check="temporal"}': [steady(1), steady(0)] },
  StoreUnreachable: { coppice_hosts: [steady(1), '1+0x40 stale'] },
  NoHostReady: { 'coppice_hosts{state="ready"}': [steady(1), steady(0)] },
  HostGone: { 'coppice_hosts{state="lost"}': ['0+0x57 1 1 1', steady(1)] },
  LeaseLapsed: { coppice_lease_held: [steady(1), steady(0)] },
  SandboxLost: { 'coppice_recoveries_total{outcome="lost"}': ['0 1+0x59', '0+0x55 1+0x4'] },
  SandboxesRollingBack: { 'coppice_recoveries_total{outcome="rolled_back"}': [rising(0.1), rising(2)] },
  UploadsFallingBehind: { coppice_not_durable_bytes: ['9000000000-1000000x60', rising(100_000_000)] },
  TransfersFailing: { coppice_transfer_failures_total: [steady(3), rising(1)] },
  DiskFillingUp: {
    coppice_disk_size_bytes: [steady(1000), steady(1000)],
    coppice_disk_free_bytes: [steady(200), '400-4x60'],
  },
  DiskFull: { coppice_vms_waiting_for_disk: [steady(0), steady(1)] },
  MemoryRunningOut: {
    coppice_memory_capacity_bytes: [steady(100), steady(100)],
    coppice_memory_used_bytes: [steady(80), steady(90)],
  },
  CreatesWaiting: { coppice_creates_waiting: ['0+0x57 5 5 5', steady(5)] },
  WorkersFallingBehind: {
    'coppice_activity_wait_seconds_bucket{le="1"}': [rising(100), rising(50)],
    'coppice_activity_wait_seconds_bucket{le="10"}': [rising(100), rising(100)],
    'coppice_activity_wait_seconds_bucket{le="+Inf"}': [rising(100), rising(100)],
  },
  CallsFailing: {
    'coppice_api_seconds_count{status="201"}': [rising(100), rising(100)],
    'coppice_api_seconds_count{status="503"}': [rising(1), rising(10)],
  },
  WorkKeepsFailing: { coppice_retries_total: ['0+0x50 1+1x9', rising(1)] },
  UnreadableRecord: { coppice_unreadable_records_total: [steady(1), '_x55 1+0x5'] },
};

test('the configuration and its rules are well formed', () =>
  promtool('check', 'config', monitoringFile('prometheus.yaml')));

test('each alert fires in trouble, and only then', async (t) => {
  assert.deepEqual(
    Object.keys(cases).map((name) => `Coppice${name}`),
    alerts.map(({ alert }) => alert),
  );
  const tests = Object.entries(cases).flatMap(([name, series]) =>
    [0, 1].map((firing) => ({
      name: `${name}, ${firing ? 'in trouble' : 'well'}`,
      interval: '1m',
      input_series: Object.entries(series).map(([selector, values]) => ({ series: selector, values: values[firing] })),
      promql_expr_test: [
        {
          expr: `count(ALERTS{alertname="Coppice${name}", alertstate="firing"}) or vector(0)`,
          eval_time: '60m',
          exp_samples: [{ labels: '{}', value: firing }],
        },
      ],
    })),
  );
  const folder = scratchFolder();
  t.after(() => rmSync(folder, { recursive: true }));
  writeFileSync(join(folder, 'cases.yaml'), stringify({ rule_files: [monitoringFile('alerts.yaml')], tests }));
  await promtool('test', 'rules', join(folder, 'cases.yaml'));
});
