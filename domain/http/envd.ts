/** What the API and the hosts must agree on about traffic to sandboxes. */
import { createHash } from 'node:crypto';

export const envdPort = 49983;
/** The version of E2B's envd whose features are served. Clients switch features on by it. */
export const envdVersion = '0.6.13';

/** Set by the API on each request to a host. */
export const hostHeaders = {
  sandbox: 'x-coppice-sandbox',
  epoch: 'x-coppice-epoch',
  port: 'x-coppice-port',
  /** On a host's answer when it does not run that sandbox. */
  refused: 'x-coppice-refused',
} as const;

export function fileSignature(query: URLSearchParams, operation: 'read' | 'write', token: string): string {
  const expiry = query.get('signature_expiration');
  const parts = [query.get('path') ?? '', operation, query.get('username') ?? '', token, ...(expiry ? [expiry] : [])];
  return `v1_${createHash('sha256').update(parts.join(':')).digest('base64').replace(/=+$/, '')}`;
}

export type Health =
  'ok' | 'unresponsive' | 'too many processes' | 'out of memory' | 'disk full' | 'host disk full' | 'disk read-only';

export interface LogEntry {
  readonly at: number;
  readonly message: string;
}

/** Sizes are in bytes. */
export interface Metric {
  readonly timestampUnix: number;
  readonly cpuCount: number;
  readonly cpuUsedPct: number;
  readonly memUsed: number;
  readonly memTotal: number;
  readonly memCache: number;
  readonly diskUsed: number;
  readonly diskTotal: number;
}
