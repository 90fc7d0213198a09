import assert from 'node:assert/strict';
import { execFileSync } from 'node:child_process';
import { once } from 'node:events';
import { createServer } from 'node:http';
import { requireIsolation } from './isolate.js';
import { coppiceCommand, runToEnd } from './processes.js';

/** A web server on this machine, for the self-test's network rules. Hosts need `variables` to let guests reach it. */
export async function startSite(address = '10.66.0.1') {
  requireIsolation();
  if (address === '10.66.0.1') execFileSync('ip', ['address', 'replace', address, 'dev', 'lo']);
  const server = createServer((_request, response) => response.end());
  await once(server.listen(0, '0.0.0.0').unref(), 'listening');
  const host = `${address}:${server.address().port}`;
  return { url: `http://${host}`, variables: { COPPICE_NETWORK_ALLOW: host } };
}

export const selfTestCommand = (site, ...flags) => [...coppiceCommand, 'selftest', '--site', site.url, ...flags];

/** Gives the exit status and the JSON. */
export async function runSelfTest(variables, site, ...flags) {
  const { status, stdout, stderr } = await runToEnd(selfTestCommand(site, '--json', ...flags), variables);
  assert.match(stdout, /^{/, stderr);
  return { status, ...JSON.parse(stdout) };
}

export const findingsOf = ({ findings }, result) =>
  findings
    .filter((finding) => finding.result === result)
    .map(({ check, where, detail }) => `${check}, ${where}: ${detail}`);

/** On a cluster of two hosts or more, where nothing need be skipped. */
export function requireAllPassed(report) {
  assert.deepEqual([...findingsOf(report, 'failed'), ...findingsOf(report, 'skipped')], []);
  assert.deepEqual([report.status, report.passed], [0, true]);
}
