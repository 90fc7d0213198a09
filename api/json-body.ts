import type { FastifyInstance } from 'fastify';
import { CoppiceError, messageOf } from '../domain/errors.js';
import { requirePlain } from '../domain/json.js';

declare module 'fastify' {
  interface FastifyContextConfig {
    /** A model can stop in the middle of a character, which is no reason to refuse its step. */
    takesModelText?: boolean;
  }
}

const utf8 = new TextDecoder('utf-8', { fatal: true });

function parseJson(body: Buffer): unknown {
  try {
    return JSON.parse(utf8.decode(body));
  } catch (error) {
    const fault = error instanceof SyntaxError ? `JSON: ${messageOf(error)}` : 'UTF-8';
    throw new CoppiceError('BadRequest', `The body is not valid ${fault}`);
  }
}

/** Whatever its label: clients label an empty body as JSON, and curl labels JSON as a form. */
export function readBodiesAsJson(app: FastifyInstance): void {
  app.removeAllContentTypeParsers();
  app.addContentTypeParser('*', { parseAs: 'buffer' }, (request, body: Buffer, done) => {
    let value: unknown;
    try {
      if (body.length > 0) value = parseJson(body);
      requirePlain(value, request.routeOptions.config.takesModelText);
    } catch (error) {
      return done(error as Error);
    }
    done(null, value);
  });
}
