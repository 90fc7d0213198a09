import type { z } from 'zod';
import { CoppiceError } from './errors.js';
import { requireShallow } from './json.js';

const membersInSample = 1000;

function sampleOf(value: unknown): unknown {
  if (typeof value !== 'object' || value === null) return value;
  if (Array.isArray(value)) return value.slice(0, membersInSample).map(sampleOf);
  const members = Object.entries(value).slice(0, membersInSample);
  return Object.fromEntries(members.map(([key, member]) => [key, sampleOf(member)]));
}

/** Zod runs out of stack while it gathers some 100,000 faults. Those of a sample then stand for them all. */
function parseWhateverItsFaults<Schema extends z.ZodType>(schema: Schema, given: unknown) {
  try {
    return schema.safeParse(given);
  } catch (error) {
    if (!(error instanceof RangeError)) throw error;
    const sampled = schema.safeParse(sampleOf(given));
    if (!sampled.success) return sampled;
    throw new CoppiceError('BadRequest', 'body: a long list or map has too many wrong values to name', {
      cause: error,
    });
  }
}

/** An absent body is an empty one, and a null field an absent one, as generated clients send them. */
export function checked<Schema extends z.ZodType>(schema: Schema, given: unknown): z.output<Schema> {
  requireShallow(given);
  const isRecord = typeof given === 'object' && given !== null && !Array.isArray(given);
  const parsed = parseWhateverItsFaults(
    schema,
    isRecord ? Object.fromEntries(Object.entries(given).filter(([, value]) => value !== null)) : (given ?? {}),
  );
  if (parsed.success) return parsed.data;
  const faults = parsed.error.issues.slice(0, 5).map(({ path, message }) => `${path.join('.') || 'body'}: ${message}`);
  throw new CoppiceError('BadRequest', faults.join('; '));
}
