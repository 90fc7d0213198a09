import { z } from 'zod';
import { errorViewSchema } from '../../domain/http/views.js';
import { e2bOperations, type Operation, ownOperations } from './operations.js';

const jsonSchemaOf = (schema: z.ZodType, io: 'input' | 'output') => ({
  ...z.toJSONSchema(schema, { io, unrepresentable: 'any' }),
  $schema: undefined,
});

const asJson = (schema: object) => ({ 'application/json': { schema } });

function parametersOf(path: string, { query, takesKey }: Operation) {
  const text = { type: 'string' };
  const { properties = {}, required = [] } = query ? jsonSchemaOf(query, 'input') : {};
  return [
    ...[...path.matchAll(/\{(\w+)\}/g)].map(([, name]) => ({ name, in: 'path', required: true, schema: text })),
    ...Object.entries(properties).map(([name, schema]) => ({
      name,
      in: 'query',
      required: required.includes(name),
      schema,
    })),
    ...(takesKey ? [{ name: 'Idempotency-Key', in: 'header', schema: text }] : []),
  ];
}

function describe(path: string, tag: string, summary: string, status: number, operation: Operation) {
  const { body, answer, isPublic } = operation;
  const description = answer || status === 204 ? 'Done' : "As in E2B's specification";
  return {
    summary,
    tags: [tag],
    security: isPublic && [],
    parameters: parametersOf(path, operation),
    requestBody: body && {
      content: body === 'archive' ? { 'application/x-tar': {} } : asJson(jsonSchemaOf(body, 'input')),
    },
    responses: {
      [status]: { description, content: answer && asJson(jsonSchemaOf(answer, 'output')) },
      default: { description: 'The cause', content: asJson({ $ref: '#/components/schemas/Error' }) },
    },
  };
}

export function openApiDocument() {
  const paths: Record<string, Record<string, object>> = {};
  for (const [tag, prefix, operations] of [
    ['E2B', '', e2bOperations],
    ['Coppice', '/coppice/v1', ownOperations],
  ] as const) {
    for (const [route, [summary, status, operation = {}]] of Object.entries(operations)) {
      const [method = '', path = ''] = route.split(' ');
      (paths[prefix + path] ??= {})[method.toLowerCase()] = describe(path, tag, summary, status, operation);
    }
  }
  return {
    openapi: '3.1.0',
    info: { title: 'Coppice', version: '1' },
    security: [{ apiKey: [] }],
    paths,
    components: {
      securitySchemes: { apiKey: { type: 'apiKey', in: 'header', name: 'X-API-Key' } },
      schemas: { Error: jsonSchemaOf(errorViewSchema, 'output') },
    },
  };
}
