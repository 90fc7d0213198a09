/** Makes the OpenAPI document from what the routes declare. */
import swagger, { type SwaggerTransform, type SwaggerTransformObject } from '@fastify/swagger';
import type { FastifyInstance } from 'fastify';
import { jsonSchemaTransform } from 'fastify-type-provider-zod';
import { z } from 'zod';
import { errorViewSchema } from '../domain/http/views.js';
import { asInE2b, noContent } from './declarations.js';

type ByStatus = Record<string, unknown>;

const keyHeader = { type: 'object', properties: { 'Idempotency-Key': { type: 'string' } } };
const withJson = (description: string, schema: unknown) => ({
  description,
  content: { 'application/json': { schema } },
});
const withoutSchema = (description: string) => ({ description, type: 'null' });

function responsesOf(declared: ByStatus, asJsonSchemas: ByStatus): ByStatus {
  const responses: ByStatus = { default: withJson('The cause', { $ref: '#/components/schemas/Error' }) };
  for (const [status, schema] of Object.entries(declared)) {
    if (schema === noContent) responses[status] = withoutSchema('Done');
    else if (schema === asInE2b) responses[status] = withoutSchema("As in E2B's specification");
    else responses[status] = withJson('Done', asJsonSchemas[status]);
  }
  return responses;
}

/** A route with no summary, such as a file of the console's, is left out. */
const describeRoute: SwaggerTransform = (given) => {
  const { url, route } = given;
  const declared = route.schema;
  if (declared?.summary === undefined) return { url, schema: { hide: true } };
  const converted = jsonSchemaTransform(given).schema;
  const schema = {
    ...converted,
    tags: [url.startsWith('/coppice/') ? 'Coppice' : 'E2B'],
    response: responsesOf(declared.response as ByStatus, converted.response as ByStatus),
    ...(route.config?.isPublic && { security: route.config.takesVolumeToken ? [{ volumeToken: [] }] : [] }),
    ...(declared.takesKey && { headers: keyHeader }),
    ...(declared.takesArchive && { consumes: ['application/x-tar'], body: {} }),
  };
  return { url, schema };
};

/** The library calls every body required, but here an absent body is an empty one. */
const withOptionalBodies: SwaggerTransformObject = (given) => {
  if (!('openapiObject' in given)) return given.swaggerObject;
  const paths = given.openapiObject.paths as Record<string, Record<string, { requestBody?: { required?: boolean } }>>;
  for (const operations of Object.values(paths)) {
    for (const { requestBody } of Object.values(operations)) delete requestBody?.required;
  }
  return given.openapiObject;
};

/** `app.swagger()` then gives the document of the routes that are registered after this. */
export function documentRoutes(app: FastifyInstance): void {
  void app.register(swagger, {
    openapi: {
      openapi: '3.1.0',
      info: { title: 'Coppice', version: '1' },
      security: [{ apiKey: [] }],
      components: {
        securitySchemes: {
          apiKey: { type: 'apiKey', in: 'header', name: 'X-API-Key' },
          volumeToken: { type: 'http', scheme: 'bearer' },
        },
        schemas: { Error: z.toJSONSchema(errorViewSchema) as object },
      },
    },
    convertConstToEnum: false,
    transform: describeRoute,
    transformObject: withOptionalBodies,
  });
}
