import { diag, DiagLogLevel } from '@opentelemetry/api';
import { OTLPTraceExporter } from '@opentelemetry/exporter-trace-otlp-http';
import { resourceFromAttributes } from '@opentelemetry/resources';
import {
  BatchSpanProcessor,
  NodeTracerProvider,
  ParentBasedSampler,
  TraceIdRatioBasedSampler,
} from '@opentelemetry/sdk-trace-node';
import type { Config } from '../domain/process/config.js';
import type { Logger } from '../domain/process/log.js';

/** Beyond this, spans are dropped, so a collector that is away costs no more memory. */
const maxQueueSize = 4096;

export function exportTraces(role: string, url: string, { hostId, tracesShare }: Config, log: Logger): void {
  const warn = (cause: string): void => log.warn({ cause }, 'cannot export traces');
  diag.setLogger({ error: warn, warn, info: warn, debug: warn, verbose: warn }, DiagLogLevel.ERROR);
  const share = new TraceIdRatioBasedSampler(tracesShare);
  new NodeTracerProvider({
    resource: resourceFromAttributes({
      'service.name': `coppice-${role}`,
      ...(role === 'host' && { 'service.instance.id': hostId }),
    }),
    sampler: new ParentBasedSampler({ root: share }),
    spanProcessors: [new BatchSpanProcessor(new OTLPTraceExporter({ url }), { maxQueueSize })],
  }).register();
}
