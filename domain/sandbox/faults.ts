import { CoppiceError } from '../errors.js';

/** What a guest can bring on itself. These words travel in the reasons for losses and failed starts, which are text. */
export const guestFaults = {
  /** The last words of a VMM that ended of its own accord. */
  stopped: 'The guest shut down, rebooted or panicked',
  silentAtStart: "The guest's first answer",
  silent: 'The guest stopped answering',
  broken: 'The guest is broken',
} as const;

/** As against a lost host, a killed VMM or a lost snapshot. A guest that prints these words blames only itself. */
export const isGuestsDoing = (reason: string): boolean =>
  Object.values(guestFaults).some((words) => reason.includes(words));

/** A host's refusal of an epoch that it has fenced. Only an epoch above `fence` can start there. */
export class EpochIsOver extends CoppiceError {
  constructor(
    sandboxId: string,
    epoch: number,
    readonly fence: number,
  ) {
    super('VmLost', `Epoch ${epoch} of sandbox ${sandboxId} is over`);
  }
}
