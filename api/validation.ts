/** Checks a request against its route's schemas: the path first, then the body, then the query. */
import type { FastifyInstance, FastifyRequest, FastifySchemaCompiler } from 'fastify';
import { z } from 'zod';
import { checked } from '../domain/checked.js';
import { CoppiceError } from '../domain/errors.js';

/** Fastify wants a refusal returned, and takes what is thrown for a failure of the server. */
function validatorOf(check: (given: unknown) => unknown) {
  return (given: unknown) => {
    try {
      return { value: check(given) };
    } catch (error) {
      if (error instanceof CoppiceError) return { error };
      throw error;
    }
  };
}

export function validateRequests(app: FastifyInstance): void {
  app.setValidatorCompiler<z.ZodType>(({ schema }) => validatorOf((given) => checked(schema, given)));
  // The schema of an answer only documents it.
  app.setSerializerCompiler(() => (answer) => JSON.stringify(answer));
}

/** For a route to which a null field is a value. `checked` drops only the outermost ones, so the body is wrapped. */
export const keepingNulls: FastifySchemaCompiler<unknown> = ({ schema }) => {
  const wrapped = z.object({ body: schema as z.ZodType });
  return validatorOf((body) => checked(wrapped, { body }).body);
};

/**
 * For a route that has other faults to report first, and so sets `attachValidation`. Its handler must call this before
 * it reads that part, or a later one.
 */
export function requireValid(
  { validationError }: Pick<FastifyRequest, 'validationError'>,
  part: 'params' | 'body' | 'querystring',
): void {
  if (validationError?.validationContext === part) throw validationError;
}
