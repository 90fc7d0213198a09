/** Checks of an update's fields. The API has made them already, and a plain Temporal client has not. */
import { CoppiceError } from '../../domain/errors.js';

export function timeoutOfRequest({ timeoutMs }: { timeoutMs: number }): number {
  if (!Number.isFinite(timeoutMs) || timeoutMs < 0) throw new CoppiceError('BadRequest', 'timeoutMs must be 0 or more');
  return timeoutMs;
}

export function wholeNumber(name: string, value: unknown, min: number, max: number): number {
  if (typeof value === 'number' && Number.isInteger(value) && value >= min && value <= max) return value;
  throw new CoppiceError('BadRequest', `${name} must be a whole number from ${min} to ${max}`);
}

/** For a caller's id, from which the ids of snapshots and children are made. */
export function requireId(name: string, id: string): void {
  if (!/^[a-z0-9]{8,40}$/.test(id)) {
    throw new CoppiceError('BadRequest', `${name} must be 8 to 40 lowercase letters and digits`);
  }
}
