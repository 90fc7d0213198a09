import { continueAsNew, sleep, workflowInfo } from '@temporalio/workflow';
import { maxEventsPerRun } from '../shared/runs.js';
import {
  answersPing,
  probe,
  probesPerLease,
  silencesBeforePing,
  takeOver,
  waitOutLease,
  type WatchInput,
} from './takeover.js';
import { WatchedLease } from './watched-lease.js';
import type { watchHost } from './workflow.js';

/** A run that an earlier release began, which probes its host without a break. Its next run is of the present kind. */
export async function pollHost(input: WatchInput): Promise<'superseded' | 'lost'> {
  const lease = new WatchedLease(input);
  let lastBeat: number | undefined;
  let silences = 0;

  for (;;) {
    if (workflowInfo().historyLength > maxEventsPerRun.watchHost) {
      await continueAsNew<typeof watchHost>({ ...input, leaseMs: lease.leaseMs });
    }
    const seen = await probe(input, silences + 1 >= silencesBeforePing);
    if (seen && seen.generation !== input.generation) {
      await lease.handOver(seen);
      return 'superseded';
    }
    lease.note(seen);
    // `removeHost` has revoked it.
    if (seen?.isRevoked) break;

    silences = seen && seen.beat === lastBeat ? silences + 1 : 0;
    lastBeat = seen?.beat;
    // With no other host to go to, revoking would only destroy VMs that may yet come back.
    const hasFailoverHost = seen?.hasHeir;
    if (silences >= silencesBeforePing && hasFailoverHost) {
      if (await answersPing({ ...input, leaseMs: lease.paceMs })) silences = 0;
      else if ((await probe(input, false))?.beat === lastBeat) break;
    }
    await sleep(Math.round(lease.paceMs / probesPerLease));
  }

  await takeOver({ ...input, leaseMs: lease.leaseMs }, () => waitOutLease(lease.leaseMs));
  return 'lost';
}
