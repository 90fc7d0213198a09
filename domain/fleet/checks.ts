/** What `coppice selftest` and the cluster tell each other. */
import { z } from 'zod';
import { messageOf } from '../errors.js';
import { hideSecrets } from '../process/secrets.js';

export const checkSchema = z.object({ ms: z.int(), failure: z.string().optional() });
export type Check = z.infer<typeof checkSchema>;

/** Of the API, or of a host. */
export const checksSchema = z.object({ store: checkSchema, temporal: checkSchema });
export type Checks = z.infer<typeof checksSchema>;

export async function checkOf(work: () => Promise<unknown>): Promise<Check> {
  const startedAt = performance.now();
  const failure = await work().then(
    () => undefined,
    (error: unknown) => hideSecrets(messageOf(error)),
  );
  return { ms: Math.round(performance.now() - startedAt), failure };
}
