import type { Connection } from '../../client/connection.js';
import { ignore } from '../../domain/async.js';
import type { NodeView } from '../../domain/http/views.js';

/** A resume sets a sandbox's time anew, which must not cut short what it had. The resume itself reports any fault. */
export async function timeOnResume(api: Connection, sandboxId: string, leastSeconds: number): Promise<number> {
  const view = await api.call<NodeView>('GET', `/coppice/v1/sandboxes/${encodeURIComponent(sandboxId)}`).catch(ignore);
  return Math.max(leastSeconds, view?.resumeSeconds ?? 0);
}
