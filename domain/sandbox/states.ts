import { type EventOf, finalStatesOf, type Lifecycle } from '../lifecycle.js';

export type SandboxState = 'starting' | 'running' | 'paused' | 'moving' | 'recovering' | 'killed' | 'failed';

const live = ['starting', 'running', 'paused', 'moving', 'recovering'] as const;

/** workflows/sandbox/ makes these transitions, each with `ledger.apply`. */
export const sandboxLifecycle = {
  name: 'sandbox',
  states: {
    starting: "Waiting for its first VM. A fork that had room on its source's host skips this, and is born running.",
    running: 'Has a VM. A checkpoint, snapshot, fork or rollback leaves it in this state.',
    paused: 'Has a checkpoint and no VM. It stays so until it is resumed or killed, or its retention ends.',
    moving: 'Stopped on one host, and being restored on another.',
    recovering: 'Has lost its VM, and is being restored from its newest checkpoint.',
    killed: 'Ended on purpose.',
    failed: 'Ended by a fault.',
  },
  transitions: {
    start: { from: ['starting'], to: 'running', when: 'A host has started it.' },
    pause: { from: ['running'], to: 'paused', when: 'A call to pause, or its timeout if it has auto-pause.' },
    resume: { from: ['paused'], to: 'running', when: 'A call to connect, or traffic if it has auto-resume.' },
    move: { from: ['running'], to: 'moving', when: 'Its host is drained, or an administrator moves it.' },
    failToMove: {
      from: ['moving', 'paused'],
      to: 'recovering',
      when: 'No other host could take it, so it is restored on its own host. Rarely, it has first lost its checkpoint on the way, and been parked.',
    },
    lose: {
      from: ['running', 'moving'],
      to: 'recovering',
      when: 'Its VM or its host is lost, it was not restored after a capture, or the checkpoint that it moves with is lost.',
    },
    restore: { from: ['moving', 'recovering'], to: 'running', when: 'A host has restored its checkpoint.' },
    park: {
      from: ['running', 'moving', 'recovering'],
      to: 'paused',
      when: 'It is left at its checkpoint, and not restored again, for one of three causes. It was lost six times in 30 s. Five restores in a row failed. Or its auto-pause came while it was recovering.',
    },
    kill: {
      from: live,
      to: 'killed',
      when: 'A call to kill, its timeout, the end of its retention while paused, or the cancellation of its workflow.',
    },
    fail: { from: live, to: 'failed', when: 'No host could start it, or it has no checkpoint left to go back to.' },
  },
} as const satisfies Lifecycle<SandboxState>;

export type SandboxEvent = EventOf<typeof sandboxLifecycle>;

const finalStates = finalStatesOf(sandboxLifecycle);

export const hasEnded = (state: SandboxState): boolean => finalStates.has(state);
