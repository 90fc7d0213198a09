/** What can be changed about a sandbox without changing its state. */
import { CoppiceError } from '../../domain/errors.js';
import type { RequestOf } from '../../domain/sandbox/messages.js';
import type { Sandbox } from './sandbox.js';

export async function setTimeout(sandbox: Sandbox, timeoutMs: number): Promise<undefined> {
  const { ledger } = sandbox;
  await sandbox.operate(() => {
    if (ledger.status.state === 'paused') {
      throw new CoppiceError('SandboxNotFound', `Sandbox ${ledger.spec.sandboxId} is paused; connect to resume it`);
    }
    const endAt = Date.now() + timeoutMs;
    ledger.change({ endAt }, { kind: 'updated', endAt });
  });
}

export async function setRetention(sandbox: Sandbox, seconds: number | null): Promise<undefined> {
  const { ledger } = sandbox;
  await sandbox.operate(() => {
    const { state, pause } = ledger.status;
    const restarted = state === 'paused' ? { at: Date.now(), diskOnly: pause?.diskOnly ?? false } : pause;
    ledger.change({ retentionSeconds: seconds ?? undefined, pause: restarted });
  });
}

export async function setNetwork(sandbox: Sandbox, request: RequestOf<'setNetwork'>): Promise<undefined> {
  const { ledger, hosts } = sandbox;
  await sandbox.operate(async () => {
    const { egress } = request;
    if (ledger.status.state === 'running') {
      const { spec, placement } = ledger;
      const call = { sandboxId: spec.sandboxId, placement, egress, sequence: ledger.nextSequence() };
      await hosts.call(placement, 'Change the network', (host) => host.setSandboxNetwork(call));
    }
    ledger.change({ egress }, { kind: 'updated' });
  });
}
