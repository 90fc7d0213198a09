import { setTimeout as sleep } from 'node:timers/promises';
import { backoffMs } from '../domain/async.js';
import type { Config } from '../domain/process/config.js';
import { messageOf } from '../domain/errors.js';
import type { Logger } from '../domain/process/log.js';
import { counter } from '../domain/process/metrics.js';

const failures = counter('temporal_connect_failures_total', 'Attempts to reach Temporal at start that failed');

/** The pause doubles after this many attempts, so that a server that is only starting is found soon. */
const attemptsPerPause = 4;
const firstPauseMs = 250;
const maxPauseMs = 5000;
/** A new deployment makes its namespace while its workers start. */
const namespaceWaitMs = 60_000;

/** The SDK gives every answer of the server as a `TransportError`, with the status only in its text. */
const refusal =
  /\b(Unauthenticated|PermissionDenied|InvalidArgument|InvalidCertificate)\b|does not have (valid authentication|permission)/;
/** The server's TLS alert for a client's certificate that is missing, or that it does not trust. */
const refusedCertificate = /received fatal alert: (UnknownCA|AccessDenied|DecryptError|\w*Certificate\w*)/;
const missingNamespace = /\bcode: NotFound\b/;

/** Decides whether a worker that cannot start should try again. */
export class Patience {
  #attempts = 0;
  #namespaceMissedAt: number | undefined;

  constructor(
    private readonly config: Config,
    private readonly log: Logger,
  ) {}

  async waitOrThrow(error: unknown): Promise<void> {
    const { temporalAddress: address = '', temporalNamespace: namespace, timeScale } = this.config;
    const cause = messageOf(error);
    if (!(error instanceof Error) || error.name !== 'TransportError') {
      throw new Error(`The worker cannot start: ${cause}`);
    }
    if (refusal.test(cause)) throw new Error(`Temporal at ${address} and this worker refuse each other: ${cause}`);
    if (refusedCertificate.test(cause)) {
      throw new Error(`Temporal at ${address} refuses this worker's certificate, COPPICE_TEMPORAL_CERT_FILE: ${cause}`);
    }
    if (missingNamespace.test(cause)) {
      this.#namespaceMissedAt ??= performance.now();
      if (performance.now() - this.#namespaceMissedAt > namespaceWaitMs * timeScale) {
        throw new Error(
          `Temporal at ${address} has no namespace '${namespace}'. Make it, or set COPPICE_TEMPORAL_NAMESPACE`,
        );
      }
    }
    failures.inc();
    const pauseMs = backoffMs(Math.floor(this.#attempts / attemptsPerPause), firstPauseMs, maxPauseMs);
    if (++this.#attempts % attemptsPerPause === 0) this.log.warn({ cause, pauseMs }, 'waiting for Temporal');
    await sleep(pauseMs);
  }
}
