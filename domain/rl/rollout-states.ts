import { finalStatesOf, type Lifecycle } from '../lifecycle.js';
import type { RolloutState } from './rollout.js';

const live = ['running', 'paused', 'cancelling'] as const;

/** workflows/rollout/ makes these transitions. The first three are also the names of its updates. */
export const rolloutLifecycle = {
  name: 'rollout',
  states: {
    running: 'Starts builds, set-ups and episodes, up to its concurrency.',
    paused: "Starts nothing. Its episodes wait before their policy's next turn.",
    cancelling: 'Has cancelled its children, and waits for them to end.',
    completed: 'Every episode has a result.',
    cancelled: 'Stopped early. The results that it had are kept.',
    failed: 'Ended by a fault of its own, which `error` gives. The failure of an episode is only a result.',
  },
  transitions: {
    pause: { from: ['running'], to: 'paused', when: 'A call to pause.' },
    resume: { from: ['paused'], to: 'running', when: 'A call to resume.' },
    cancel: {
      from: ['running', 'paused'],
      to: 'cancelling',
      when: 'A call to cancel, or the cancellation of its workflow.',
    },
    complete: { from: live, to: 'completed', when: 'The last result is stored.' },
    stop: {
      from: ['cancelling'],
      to: 'cancelled',
      when: 'Its last child has ended, and some episodes have no result.',
    },
    fail: { from: live, to: 'failed', when: 'Its request is invalid, or its results cannot be stored.' },
  },
} as const satisfies Lifecycle<RolloutState>;

const finalStates = finalStatesOf(rolloutLifecycle);

export const isRolloutOver = (state: RolloutState): boolean => finalStates.has(state);
