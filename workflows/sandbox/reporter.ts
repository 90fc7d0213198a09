import { CancellationScope, patched, startChild } from '@temporalio/workflow';
import { ignore } from '../../domain/async.js';
import type { ReportedEvent } from '../../domain/sandbox/event-views.js';
import type { LifecycleEvent } from '../../domain/sandbox/events.js';
import type { SandboxRecord } from '../../domain/sandbox/sandbox.js';
import { outlivesParent } from '../shared/children.js';

/** Starts a delivery for each event of a sandbox whose team has webhooks. No caller waits for that. */
export class Reporter {
  #starting = 0;

  /** Temporal starts no child of a run that has closed. */
  get isIdle(): boolean {
    return this.#starting === 0;
  }

  report({ spec, status }: SandboxRecord, event: LifecycleEvent): void {
    if (!status.enrolment?.reportsEvents || !patched('report-events')) return;
    const args: [ReportedEvent] = [{ spec, event, reason: status.reason }];
    const options = { ...outlivesParent, workflowId: `event-${spec.sandboxId}-${event.number}`, args };
    this.#starting++;
    void CancellationScope.nonCancellable(() => startChild('deliverEvent', options))
      .catch(ignore)
      .finally(() => this.#starting--);
  }
}
