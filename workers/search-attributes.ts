import { setTimeout as sleep } from 'node:timers/promises';
import { type Client, Connection, isGrpcServiceError } from '@temporalio/client';
import { grpcCodes } from '../api/temporal/calls.js';
import { CoppiceError, messageOf } from '../domain/errors.js';
import type { Logger } from '../domain/process/log.js';
import { searchAttributes } from '../domain/temporal/names.js';

/** Permission denied, unimplemented and unauthenticated. */
const forbiddenCodes = new Set<number>([7, 12, 16]);
const indexedTypes = { KEYWORD: 2, INT: 3, DATETIME: 6, KEYWORD_LIST: 7 };
const attempts = 60;

/** Where this is not allowed, as in Temporal Cloud, the operator adds them. */
async function addSearchAttributes({ connection }: Client, namespace: string): Promise<void> {
  if (!(connection instanceof Connection)) throw new Error('The client has no operator service');
  const { operatorService } = connection;
  const { customAttributes } = await operatorService.listSearchAttributes({ namespace });
  const missing = Object.entries(searchAttributes).filter(([name]) => !(name in customAttributes));
  if (missing.length === 0) return;
  const added = Object.fromEntries(missing.map(([name, type]) => [name, indexedTypes[type]]));
  await operatorService.addSearchAttributes({ namespace, searchAttributes: added });
}

/** A query that names them all is refused until Temporal knows them. */
async function requireKnown(client: Client): Promise<void> {
  const named = Object.keys(searchAttributes).map((name) => `${name} IS NULL`);
  await client.workflow.count(`WorkflowId = 'none' AND ${named.join(' AND ')}`);
}

/**
 * A Temporal that has only just been set up takes a moment to know its namespace, and then the attributes. A worker must
 * not begin without them, since each sandbox's workflow would stall at its next change.
 */
export async function ensureSearchAttributes(client: Client, namespace: string, log: Logger): Promise<void> {
  for (let attempt = 1; ; attempt++) {
    let isForbidden = false;
    try {
      await addSearchAttributes(client, namespace).catch((error: unknown) => {
        isForbidden = isGrpcServiceError(error) && forbiddenCodes.has(error.code);
        if (!isForbidden) throw error;
      });
      return await requireKnown(client);
    } catch (error) {
      if (attempt < attempts && !(isForbidden as boolean)) {
        await sleep(Math.min(1000, 100 * attempt));
        continue;
      }
      const cause = error instanceof Error && isGrpcServiceError(error.cause) ? error.cause : error;
      if (isGrpcServiceError(cause) && cause.code.valueOf() === grpcCodes.invalidArgument) {
        const wanted = Object.entries(searchAttributes).map(([name, type]) => `${name} (${type})`);
        throw new CoppiceError(
          'WrongState',
          `Add these search attributes to the namespace: ${wanted.join(', ')}. ${cause.details}`,
        );
      }
      return log.warn(
        { cause: messageOf(error), searchAttributes },
        'cannot check the search attributes; they must exist',
      );
    }
  }
}
