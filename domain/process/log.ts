import { type Logger, pino } from 'pino';
import { hideSecrets } from './secrets.js';

export type { Logger };

/** Written synchronously, so that a process's last line survives its death. A full disk only loses lines. */
export function createLogger(role: string, level: string, host?: string): Logger {
  const destination = pino.destination({ fd: 2, sync: true, maxLength: 1 << 20 });
  destination.on('error', () => undefined);
  // Once its buffer is full it drops each line without trying to write, so the log would never start again.
  destination.on('drop', () => destination.write(''));
  const hooks = { streamWrite: hideSecrets };
  return pino({ level, hooks, base: { role, host }, timestamp: pino.stdTimeFunctions.isoTime }, destination);
}
