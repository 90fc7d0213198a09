import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { HostClient } from '../../dist/api/host-client.js';
import { Keys, randomId } from '../../dist/domain/keys.js';
import { hintPath } from '../../dist/domain/sandbox/hints.js';
import { timeScale } from './wait.js';

/** Talks to hosts as an API does. */
export function hostClientOf(cluster) {
  const secret =
    cluster.settings.COPPICE_SECRET ?? JSON.parse(readFileSync(join(cluster.dataDir, 'secrets.json'))).secret;
  const fleet = { recent: () => cluster.call('GET', '/coppice/v1/hosts') };
  return new HostClient(fleet, new Keys(secret), timeScale);
}

/** With no call behind it. */
export const sendHint = (cluster, hostId, hint) => hostClientOf(cluster).tell(hostId, hintPath, hint);

/** Straight through Temporal, so that no API sends a hint. */
export const callWithNoHint = (cluster, { sandboxId }, name, request) =>
  cluster.withTemporal(({ workflow }) =>
    workflow
      .getHandle(`sandbox-${sandboxId}`)
      .executeUpdate(name, { args: [{ timeoutMs: 600_000 * timeScale, ...request }] }),
  );

export async function forkWithNoHint(cluster, sandbox, count, operationId = randomId()) {
  const { result } = await callWithNoHint(cluster, sandbox, 'fork', { operationId, count });
  return Promise.all(result.children.map(({ sandboxId }) => cluster.connect(sandboxId)));
}

/** The hint that a resume of this paused sandbox would give now, and the host that it would go to. */
export async function resumeHintOf(cluster, sandbox) {
  const { checkpoint, machine, hostId } = await cluster.record(sandbox);
  const hint = { kind: 'start', sandboxId: sandbox.sandboxId, snapshotId: checkpoint.snapshotId, machine };
  return { hostId, hint };
}

export async function wasHinted(cluster, { sandboxId }) {
  const { logs } = await cluster.call('GET', `/v2/sandboxes/${sandboxId}/logs`);
  return logs.some(({ message }) => message.includes('on a hint'));
}
