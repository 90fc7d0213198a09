import type { FastifyRequest } from 'fastify';
import { CoppiceError } from '../domain/errors.js';
import type { Keys } from '../domain/keys.js';
import type { Idempotency } from '../domain/sandbox/sandbox.js';
import { withinTeam } from '../domain/teams/names.js';

export function idempotencyOf(keys: Keys, { headers, team }: FastifyRequest, body: unknown): Idempotency | undefined {
  const key = headers['idempotency-key'];
  if (key === undefined) return undefined;
  if (typeof key !== 'string' || !/^[\x21-\x7e]{1,255}$/.test(key)) {
    throw new CoppiceError('BadRequest', 'Idempotency-Key must be 1 to 255 printable characters');
  }
  return { key: keys.digest(withinTeam(team, `key ${key}`)), fingerprint: keys.digest(`body ${JSON.stringify(body)}`) };
}
