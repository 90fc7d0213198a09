import type { IncomingHttpHeaders } from 'node:http';
import { CoppiceError } from '../../domain/errors.js';
import type { Keys } from '../../domain/keys.js';
import { hasRandomPlaceholder, placeholderPattern, randomPrefix } from '../../domain/secrets/header-rules.js';
import type { Team } from '../../domain/teams/names.js';
import type { Secrets } from '../../storage/teams/secrets.js';

export interface SecretSource {
  readonly secrets: Secrets;
  readonly keys: Keys;
}

/** Node reads and writes a header's bytes as Latin-1. */
const onTheWire = (text: string): string => Buffer.from(text).toString('latin1');

/** Each secret is read anew, so a change to it holds from the next request on. */
async function filled({ secrets, keys }: SecretSource, team: Team, value: string): Promise<string> {
  const values = new Map<string, string>();
  for (const [, reference = ''] of value.matchAll(placeholderPattern)) {
    if (values.has(reference)) continue;
    const secret = await secrets.findReferenced(team, reference);
    const what = reference.startsWith(randomPrefix) ? 'a secret' : `the secret ${reference}`;
    if (!secret) throw new CoppiceError('NotFound', `a header rule names ${what}, which does not exist`);
    values.set(reference, keys.unseal(secret.content).value ?? '');
  }
  return value.replace(placeholderPattern, (_all, reference: string) => values.get(reference) ?? '');
}

/** A value with a random placeholder is filled in only for a request that has sent it, and is otherwise removed. */
export async function withRule(
  source: SecretSource,
  team: Team,
  rule: Readonly<Record<string, string>>,
  sent: IncomingHttpHeaders,
): Promise<IncomingHttpHeaders> {
  const headers = new Map(Object.entries(sent));
  for (const [given, value] of Object.entries(rule)) {
    const name = given.toLowerCase();
    if (hasRandomPlaceholder(value) && headers.get(name) !== onTheWire(value.trim())) headers.delete(name);
    else headers.set(name, onTheWire(await filled(source, team, value)));
  }
  return Object.fromEntries(headers);
}
