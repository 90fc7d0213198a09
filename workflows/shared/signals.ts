/** The signals of all workflows, typed. The `messages.ts` files of domain/ say what each means. */
import { CancellationScope, defineSignal, getExternalWorkflowHandle, workflowInfo } from '@temporalio/workflow';
import { ignore } from '../../domain/async.js';
import { hasType } from '../../domain/errors.js';
import type { EpisodeSignals, Report, RolloutSignals, WindowSignals } from '../../domain/rl/messages.js';
import type { SandboxSignals } from '../../domain/sandbox/messages.js';
import { rolloutWorkflowId, windowPrefix } from '../../domain/temporal/names.js';
import { reasonOf } from './failures.js';

type Signals = SandboxSignals & EpisodeSignals & RolloutSignals & WindowSignals;
type ArgumentsOf<Name extends keyof Signals> = Signals[Name] extends undefined ? [] : [Signals[Name]];

const define = <Name extends keyof Signals>(name: Name) => defineSignal<ArgumentsOf<Name>, Name>(name);

export const vmMissingSignal = define('vmMissing');
export const hostLostSignal = define('hostLost');
export const indexSignal = define('index');
export const enrolSignal = define('enrol');
export const holdSignal = define('hold');
export const weightsSignal = define('weights');
export const sandboxResumedSignal = define('sandboxResumed');
export const reportSignal = define('report');
export const warnSignal = define('warn');
export const windowNewsSignal = define('windowNews');
export const orderSignal = define('order');
export const publishedSignal = define('published');

/**
 * By signal, since a rollout continues as new while its children run. One that has ended is not told.
 * A window hears of its own children.
 */
export function reportToRollout(rolloutId: string, outcome: Omit<Report, 'workflowId'> = {}): Promise<void> {
  const { workflowId: parentId = '' } = workflowInfo().parent ?? {};
  const rollout = getExternalWorkflowHandle(
    parentId.startsWith(windowPrefix(rolloutId)) ? parentId : rolloutWorkflowId(rolloutId),
  );
  const report = { workflowId: workflowInfo().workflowId, ...outcome };
  return CancellationScope.nonCancellable(() => rollout.signal(reportSignal, report)).catch(ignore);
}

export const warnRollout = (rolloutId: string, warning: string): Promise<void> =>
  getExternalWorkflowHandle(rolloutWorkflowId(rolloutId)).signal(warnSignal, warning).catch(ignore);

export const reportOfFailure = (error: unknown): Omit<Report, 'workflowId'> => ({
  error: reasonOf(error),
  mayRetry: !hasType(error, 'BadRequest', 'NotFound', 'TemplateNotFound', 'Unsupported'),
});
