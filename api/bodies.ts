/** How a request's body is read, before its route's schema sees it. */
import type { FastifyInstance } from 'fastify';
import { CoppiceError, messageOf } from '../domain/errors.js';
import { requirePlain } from '../domain/json.js';
import type { Api } from './declarations.js';

declare module 'fastify' {
  interface FastifyContextConfig {
    /** A model can stop in the middle of a character, which is no reason to refuse its step. */
    takesModelText?: boolean;
  }
  interface FastifyRequest {
    /** Without the defaults that a schema adds, and with the fields that it drops. */
    bodyAsSent: unknown;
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
  app.decorateRequest('bodyAsSent');
  app.removeAllContentTypeParsers();
  app.addContentTypeParser('*', { parseAs: 'buffer' }, (request, body: Buffer, done) => {
    let value: unknown;
    try {
      if (body.length > 0) value = parseJson(body);
      requirePlain(value, request.routeOptions.config.takesModelText);
    } catch (error) {
      return done(error as Error);
    }
    request.bodyAsSent = value;
    done(null, value);
  });
}

/** The routes that `addRoutes` adds to its scope read their bodies themselves, as streams. */
export function withUnreadBodies(app: Api, addRoutes: (scope: Api) => void): void {
  void app.register((scope: Api, _options, registered) => {
    scope.removeAllContentTypeParsers();
    scope.addContentTypeParser('*', (_request, _body, done) => done(null));
    addRoutes(scope);
    registered();
  });
}
