import assert from 'node:assert/strict';
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { parse } from 'yaml';
import { inCache } from './long-tools.js';
import { repository, runToEnd } from './processes.js';

export const monitoringFile = (name) => join(repository, 'infra/monitoring', name);
export const alerts = parse(readFileSync(monitoringFile('alerts.yaml'), 'utf8')).groups.flatMap(({ rules }) => rules);
export const panels = JSON.parse(readFileSync(monitoringFile('dashboard.json'), 'utf8')).panels.filter(
  ({ targets }) => targets,
);

export const prometheusProgram = inCache('prometheus/usr/bin/prometheus');

export async function promtool(...args) {
  const { status, stdout, stderr } = await runToEnd([inCache('prometheus/usr/bin/promtool'), ...args]);
  assert.equal(status, 0, stdout + stderr);
}
