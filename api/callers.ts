/** Noticing that a caller has left without its answer. */
import type { FastifyReply } from 'fastify';
import { CoppiceError } from '../domain/errors.js';

/** Calls back once, when the answer has been sent or the caller has left. */
export function whenCallEnds({ raw: response }: FastifyReply, ended: (hasCallerLeft: boolean) => void): void {
  if (response.destroyed) ended(true);
  else response.once('close', () => ended(!response.writableEnded));
}

export function whenCallerLeaves(reply: FastifyReply): AbortSignal {
  const left = new AbortController();
  whenCallEnds(reply, (hasCallerLeft) => {
    if (hasCallerLeft) left.abort(new CoppiceError('WrongState', 'The caller has left'));
  });
  return left.signal;
}
