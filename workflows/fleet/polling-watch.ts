import { continueAsNew, sleep, upsertMemo, workflowInfo } from '@temporalio/workflow';
import { maxEventsPerRun } from '../shared/runs.js';
import {
  answersPing,
  probe,
  probesPerLease,
  silencesBeforePing,
  startWatch,
  takeOver,
  waitOutLease,
  type WatchInput,
} from './takeover.js';
import type { watchHost } from './workflow.js';

/** A run that an earlier release began, which probes its host without a break. Its next run is of the present kind. */
export async function pollHost(input: WatchInput): Promise<'superseded' | 'lost'> {
  const { hostId, generation } = input;
  // The pace follows the host's setting. The lease only rises, since what the host has granted itself may still last.
  let paceMs = input.leaseMs;
  let leaseMs = input.leaseMs;
  let lastBeat: number | undefined;
  let silences = 0;

  for (;;) {
    if (workflowInfo().historyLength > maxEventsPerRun.watchHost) {
      await continueAsNew<typeof watchHost>({ ...input, leaseMs });
    }
    const seen = await probe(input, silences + 1 >= silencesBeforePing);
    if (seen && seen.generation !== generation) {
      // The host starts its next watch itself, but may die before it can.
      if (seen.generation !== undefined) {
        await startWatch({ hostId, generation: seen.generation, leaseMs: seen.leaseMs ?? leaseMs }, 'REJECT_DUPLICATE');
      }
      return 'superseded';
    }
    if (seen?.leaseMs !== undefined) {
      paceMs = seen.leaseMs;
      leaseMs = Math.max(leaseMs, seen.leaseMs);
      if (workflowInfo().memo?.leaseMs !== leaseMs) upsertMemo({ leaseMs });
    }
    // `removeHost` has revoked it.
    if (seen?.isRevoked) break;

    silences = seen && seen.beat === lastBeat ? silences + 1 : 0;
    lastBeat = seen?.beat;
    // With no other host to go to, revoking would only destroy VMs that may yet come back.
    const hasFailoverHost = seen?.hasHeir;
    if (silences >= silencesBeforePing && hasFailoverHost) {
      if (await answersPing({ ...input, leaseMs: paceMs })) silences = 0;
      else if ((await probe(input, false))?.beat === lastBeat) break;
    }
    await sleep(Math.round(paceMs / probesPerLease));
  }

  await takeOver({ ...input, leaseMs }, () => waitOutLease(leaseMs));
  return 'lost';
}
