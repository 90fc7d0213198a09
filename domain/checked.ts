import type { z } from 'zod';
import { CoppiceError } from './errors.js';
import { requireShallow } from './json.js';
import { parseWhateverItsFaults } from './long-lists.js';

/** An absent body is an empty one, and a null field an absent one, as generated clients send them. */
export function checked<Schema extends z.ZodType>(schema: Schema, given: unknown): z.output<Schema> {
  requireShallow(given);
  const isRecord = typeof given === 'object' && given !== null && !Array.isArray(given);
  const parsed = parseWhateverItsFaults(
    schema,
    isRecord ? Object.fromEntries(Object.entries(given).filter(([, value]) => value !== null)) : (given ?? {}),
  );
  if (parsed.success) return parsed.data;
  const faults = parsed.error.issues.slice(0, 5).map((issue) => {
    // For a key, zod's own message says only that it is invalid.
    const { message } = (issue.code === 'invalid_key' && issue.issues[0]) || issue;
    return `${issue.path.join('.') || 'body'}: ${message}`;
  });
  throw new CoppiceError('BadRequest', faults.join('; '));
}
