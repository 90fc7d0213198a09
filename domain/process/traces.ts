/** Spans. They do nothing until workers/trace-export.ts has been started. No attribute holds a user's text. */
import { context, propagation, ROOT_CONTEXT, type SpanOptions, SpanStatusCode, trace } from '@opentelemetry/api';
import { ignore } from '../async.js';
import { problemOf } from '../errors.js';

export const tracer = trace.getTracer('coppice');

/** In W3C's form. */
export function currentTraceParent(): string | undefined {
  const carrier: { traceparent?: string } = {};
  propagation.inject(context.active(), carrier);
  return carrier.traceparent;
}

export const contextOf = (traceparent: string | undefined) => propagation.extract(ROOT_CONTEXT, { traceparent });

export function inSpan<Value>(
  name: string,
  options: SpanOptions,
  traceParent: string | undefined,
  work: () => Promise<Value>,
): Promise<Value> {
  return tracer.startActiveSpan(name, options, contextOf(traceParent), async (span) => {
    try {
      return await work();
    } catch (error) {
      span.setStatus({ code: SpanStatusCode.ERROR, message: problemOf(error).type });
      throw error;
    } finally {
      span.end();
    }
  });
}

/** Only within a span that is still open, since background work inherits the context that started it. Returns its end. */
export function startInnerSpan(name: string): (hasFailed?: boolean) => void {
  if (!trace.getActiveSpan()?.isRecording()) return ignore;
  const span = tracer.startSpan(name);
  return (hasFailed) => {
    if (hasFailed) span.setStatus({ code: SpanStatusCode.ERROR });
    span.end();
  };
}
