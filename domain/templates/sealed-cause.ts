/** A failed step's cause quotes its command and output, which must not be readable in a history or a log. */
import type { Keys } from '../keys.js';
import { limits } from '../limits.js';
import { abridged } from '../text.js';

const prefix = "The step failed, and the build's status says why. Sealed: ";

/** Shortened first: a sealed message that was cut on its way would not open. */
export const sealCause = (keys: Keys, cause: string): string =>
  prefix + keys.seal({ cause: abridged(cause, limits.messageLength) }).sealed;

export const openCause = (keys: Keys, message: string): string =>
  message.startsWith(prefix) ? (keys.unseal({ sealed: message.slice(prefix.length) }).cause ?? message) : message;
