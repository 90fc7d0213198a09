import { readFileSync } from 'node:fs';
import { Client, Connection, type TLSConfig } from '@temporalio/client';
import { type Config, required } from '../domain/process/config.js';
import { dataConverter } from './data-converter.js';
import { traceUpdates } from './trace-interceptors.js';

export function temporalOptions(config: Config): { address: string; apiKey?: string; tls: TLSConfig | false } {
  const { temporalCaFile: ca, temporalCertFile: cert, temporalApiKey: apiKey } = config;
  const tls = {
    serverRootCACertificate: ca === undefined ? undefined : readFileSync(ca),
    clientCertPair:
      cert === undefined
        ? undefined
        : { crt: readFileSync(cert), key: readFileSync(required(config, 'temporalKeyFile')) },
  };
  const usesTls = config.temporalTls ?? (ca ?? cert ?? apiKey) !== undefined;
  return { address: required(config, 'temporalAddress'), apiKey, tls: usesTls && tls };
}

/** Connects on first use, so a process can start, and serve guests, while Temporal is down. */
export function createTemporalClient(config: Config): Client {
  const connection = Connection.lazy({
    ...temporalOptions(config),
    // Callers retry within their own deadlines.
    interceptors: [],
    channelArgs: {
      // The workers' native connection takes no proxy from the environment, so neither may this one.
      'grpc.enable_http_proxy': 0,
      'grpc.initial_reconnect_backoff_ms': 100,
      'grpc.max_reconnect_backoff_ms': 500,
      'grpc.keepalive_time_ms': 10_000,
      'grpc.keepalive_timeout_ms': 10_000,
    },
  });
  const interceptors = { workflow: config.tracesUrl === undefined ? [] : [traceUpdates] };
  return new Client({ connection, namespace: config.temporalNamespace, dataConverter, interceptors });
}
