/** What an episode and its host say of an agent in the guest. */
import type { Sealed } from '../templates/template.js';
import type { Egress } from '../sandbox/network.js';
import type { Observation } from './episode.js';
import type { StepCall, StepDone, TaskCall } from './messages.js';
import type { AgentPolicy } from './policy.js';

export interface AgentInstall {
  readonly command?: string;
  readonly env?: Sealed;
  readonly egress?: Egress;
  readonly timeoutMs: number;
}

/** One step of an agent: its call to the model is answered, and it runs until it calls again. */
export interface AgentCall extends TaskCall, Pick<StepCall, 'path' | 'budgetMs' | 'checkpointFor'> {
  readonly policy: AgentPolicy;
  /** The longest that the agent may work in it, and how long the workflow has waited already. */
  readonly limitMs: number;
  readonly waitedMs: number;
  /** Names this try at the step, for a hold that comes meanwhile. */
  readonly tryId: string;
  /** The episode takes no step after this one, so the model is not asked for that. */
  readonly isLast: boolean;
}

/** The model's server has refused a call, and the agent has been told. */
export interface AgentRefusal {
  readonly message: string;
  readonly isOverflow?: boolean;
  /** What the model wrote is the cause. */
  readonly isModels?: boolean;
}

export interface AgentProgress {
  /** It has a call that the model is yet to get, or has got; it is at work; it has ended; or its time is up. */
  readonly state: 'calling' | 'thinking' | 'working' | 'exited' | 'late';
  /** Of the agent's time. */
  readonly spentMs: number;
  readonly step?: Pick<StepDone, 'storedBytes' | 'snapshot'> & { readonly warning?: string };
  readonly refusal?: AgentRefusal;
  readonly exit?: Observation;
  /** It was the model that used the time up. */
  readonly isModelLate?: boolean;
}
