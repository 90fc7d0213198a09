/**
 * Walks a JSON Schema. A place is named by its dotted path, such as `body.steps.0.type`. `usual` has valid values: under
 * a whole path for a field that is always sent, and under the end of one for wherever such a field is needed.
 */
import { Suffix } from './values.js';

const branchesOf = (schema) => schema.anyOf ?? schema.oneOf;
const isMap = ({ additionalProperties: values, properties }) => !properties && typeof values === 'object';

/** The least that is valid. */
export function usualValue(schema, at, usual) {
  if ('const' in schema) return schema.const;
  const known = at.map((_, from) => at.slice(from).join('.')).find((name) => Object.hasOwn(usual, name));
  if (known !== undefined) return usual[known];
  if (branchesOf(schema)) return usualValue(branchesOf(schema)[0], at, usual);
  if (schema.enum) return schema.enum[0];
  switch (schema.type) {
    case 'object': {
      const isSent = ([key]) => schema.required?.includes(key) || Object.hasOwn(usual, [...at, key].join('.'));
      const fields = Object.entries(schema.properties ?? {}).filter(isSent);
      return Object.fromEntries(fields.map(([key, field]) => [key, usualValue(field, [...at, key], usual)]));
    }
    case 'array':
      return schema.minItems ? [usualValue(schema.items, [...at, 0], usual)] : [];
    case 'integer':
    case 'number':
      return Math.max(schema.minimum ?? 0, 60);
    case 'boolean':
      return true;
    default:
      return 'x';
  }
}

/** Each place has `fill(value, usual)`, which gives a whole that is valid but for that value. */
export function* placesIn(schema, at = []) {
  if (branchesOf(schema)) {
    for (const branch of branchesOf(schema)) yield* placesIn(branch, at);
    return;
  }
  function* within(inner, key, wrap) {
    for (const place of placesIn(inner, [...at, key])) {
      yield { ...place, fill: (value, usual) => wrap(place.fill(value, usual), usual) };
    }
  }
  const fill = (value, usual) => (value instanceof Suffix ? usualValue(schema, at, usual) + value.text : value);
  yield { name: at.join('.'), schema, fill };
  for (const [key, field] of Object.entries(schema.properties ?? {})) {
    yield* within(field, key, (value, usual) => ({ ...usualValue(schema, at, usual), [key]: value }));
  }
  if (schema.items) yield* within(schema.items, 0, (item) => [item]);
  if (isMap(schema)) {
    yield* within({ type: 'string' }, '(key)', (key) => ({ [typeof key === 'string' ? key : 'x']: 'x' }));
    yield* within(schema.additionalProperties, '(value)', (value) => ({ x: value }));
  }
}

export const objectOf = (properties, required = []) => ({ type: 'object', properties, required });
