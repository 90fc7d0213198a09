import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { HostClient } from '../../dist/api/host-client.js';
import { Keys } from '../../dist/domain/keys.js';
import { hintPath } from '../../dist/domain/sandbox/hints.js';
import { timeScale } from './wait.js';

/** Sends a hint as an API would, with no call behind it. */
export async function sendHint(cluster, hostId, hint) {
  const secret =
    cluster.settings.COPPICE_SECRET ?? JSON.parse(readFileSync(join(cluster.dataDir, 'secrets.json'))).secret;
  const fleet = { recent: () => cluster.call('GET', '/coppice/v1/hosts') };
  await new HostClient(fleet, new Keys(secret), timeScale).tell(hostId, hintPath, hint);
}

/** The hint that a resume of this paused sandbox would give now, and the host that it would go to. */
export async function resumeHintOf(cluster, sandbox) {
  const { checkpoint, machine } = await cluster.record(sandbox);
  const hint = { kind: 'start', sandboxId: sandbox.sandboxId, snapshotId: checkpoint.snapshotId, machine };
  return { hostId: checkpoint.hostId, hint };
}

export async function wasHinted(cluster, { sandboxId }) {
  const { logs } = await cluster.call('GET', `/v2/sandboxes/${sandboxId}/logs`);
  return logs.some(({ message }) => message.includes('on a hint'));
}
