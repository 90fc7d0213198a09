import { context, SpanKind, SpanStatusCode, trace } from '@opentelemetry/api';
import type { FastifyInstance } from 'fastify';
import { headerOf } from '../domain/http/http.js';
import { contextOf, tracer } from '../domain/process/traces.js';

/** A span for each control call that has been let in, under the caller's own if it sends `traceparent`. */
export function traceCalls(app: FastifyInstance): void {
  app.addHook('preHandler', ({ method, raw, routeOptions: { url, config } }, reply, done) => {
    if (url === undefined || config.isPublic) return done();
    const parent = contextOf(headerOf(raw, 'traceparent'));
    const attributes = { 'http.request.method': method, 'http.route': url };
    const span = tracer.startSpan(`${method} ${url}`, { kind: SpanKind.SERVER, attributes }, parent);
    reply.raw.once('close', () => {
      span.setAttribute('http.response.status_code', reply.statusCode);
      if (reply.statusCode >= 500) span.setStatus({ code: SpanStatusCode.ERROR });
      span.end();
    });
    context.with(trace.setSpan(parent, span), done);
  });
}
