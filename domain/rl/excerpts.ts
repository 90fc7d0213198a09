/** Cuts text from a guest or a model to what a history can hold. Workflows load this, so it does without `Buffer`. */
import { abridged, wellFormed } from '../text.js';
import { rlLimits } from './limits.js';

const encodedBytes = (text: string): number => new TextEncoder().encode(JSON.stringify(text)).length;

export const shortMessage = (message: string): string => abridged(message, rlLimits.messageLength);

/** At most that many bytes as JSON, where a control character takes six. `maxBytes` must be 100 or more. */
export function excerpt(text: string, maxBytes: number): string {
  let kept = wellFormed(text);
  for (let bytes = encodedBytes(kept); bytes > maxBytes; bytes = encodedBytes(kept)) {
    kept = abridged(text, Math.floor((kept.length * maxBytes) / bytes));
  }
  return kept;
}
