/** Values that programs tend to mishandle. None is a URL, so none can send anything to another machine. */

/** How many of them are sent, as a multiple of what `npm test` sends. */
export const effort = Number(process.env.AWKWARD_EFFORT ?? 1);

/** Goes on the wire as it is. */
export class Verbatim {
  constructor(text) {
    this.text = text;
  }
}

/** Follows the value that its place would usually have. */
export class Suffix {
  constructor(text) {
    this.text = text;
  }
}

export const nested = (depth) => new Verbatim('['.repeat(depth) + ']'.repeat(depth));

const shortTexts = [
  ...['', ' ', '\n', 'a\r\nb: c', '\0', 'a\0b', '\x01\x1b[2J\x7f', '\u2028', '\ufeff', '\uffff'],
  ...['\ud800', 'a\udc00b', '😀', 'İß', 'e\u0301'],
  ...["'", '"', '\\', '`', "' OR WorkflowId != '", '$&$`', '${PORT}', '$(', '{{', '--help', '=', 'a=%', ',', '*'],
  ...['.', '..', '../', '../../x', '/', '//', '/a/../..', 'a/b/c', ':', 'a:b:c', '@', '%', '%00', '?#'],
  ...['__proto__', 'constructor', 'toString', 'null', 'NaN', '-1', '0', '1e400', '9'.repeat(30)],
  ...['0.0.0.0/0', '::/0', '127.0.0.1/33', '+275760-09-13T00:00:00.001Z', 'coppice.checkpointSeconds', '/_sys/a'],
];

/** A control character is six bytes of JSON, and an emoji can be cut in half. */
const longTexts = [
  ...[200, 256, 5000, 100_000, 900_000].map((length) => 'a'.repeat(length)),
  ...[200, 2700, 10_000, 100_000].map((length) => '\x01'.repeat(length)),
  ...[50, 1000, 25_000].map((length) => `a${'😀'.repeat(length)}`),
  'a/'.repeat(500),
];

const numbers = [
  ...[0, -1, 1, 0.5, 1.0005, 1e-9, 5e-324, 65_536, 2 ** 31, 2 ** 32 - 1, 2 ** 53 - 1, 2 ** 53, 1e21, -1e308, 1e308],
  ...['-0', '1e999'].map((text) => new Verbatim(text)),
];

const structures = [
  ...[undefined, null, true, 7, 'text', [], {}, [null], [[]], { '': '' }, { toString: 1, toJSON: 1, length: 1e9 }],
  ...[90, 101, 50_000].map(nested),
  ...[
    '{"__proto__":{"x":1}}',
    '{"constructor":{"prototype":1}}',
    '{"\\ud800":1}',
    '{',
    `[${'1e20,'.repeat(150_000)}0]`,
  ].map((text) => new Verbatim(text)),
];

export const badEscapes = ['%', '%zz', '%c0%af', '%ff', '%ed%a0', '%2e%2e%2f', '../..', 'a&a=b', '[]'].map(
  (text) => new Verbatim(text),
);

const edgesOf = (...bounds) => bounds.filter(Number.isFinite).flatMap((bound) => [bound - 1, bound, bound + 1]);

/** Of the type that a JSON Schema asks for, and around its bounds. */
export function valuesOfType(schema) {
  if (schema.enum || 'const' in schema) return schema.enum ?? [schema.const];
  switch (schema.type) {
    case 'string':
      return [
        ...shortTexts,
        ...longTexts,
        ...shortTexts.map((text) => new Suffix(text)),
        ...edgesOf(schema.maxLength).flatMap((length) => ['a', '\x01', '€'].map((letter) => letter.repeat(length))),
      ];
    case 'integer':
    case 'number':
      return [...numbers, ...edgesOf(schema.minimum, schema.exclusiveMinimum, schema.maximum)];
    case 'boolean':
      return [true, false];
    case undefined:
      return [...structures, ...shortTexts, ...longTexts, ...numbers];
    default:
      return structures;
  }
}

export const valuesOfOtherTypes = [...structures, '\ud800', '\0', '', -1, 0.5];

export function toJson(value) {
  if (value instanceof Verbatim) return value.text;
  if (Array.isArray(value)) return `[${value.map((item) => toJson(item) ?? 'null').join()}]`;
  if (typeof value !== 'object' || value === null) return JSON.stringify(value);
  const members = Object.entries(value).filter(([, member]) => member !== undefined);
  return `{${members.map(([key, member]) => `${JSON.stringify(key)}:${toJson(member)}`).join()}}`;
}

/** Node refuses a head of more than 16 KiB before the API sees it. */
const maxInHead = 1200;
const toText = (value) => (typeof value === 'string' ? value : (toJson(value) ?? '')).slice(0, maxInHead);

/** Half of a pair gets the three bytes that a careless encoder would give it. */
export function toUrlPart(value) {
  if (value instanceof Verbatim) return toText(value);
  const encode = (letter) => (letter.isWellFormed() ? encodeURIComponent(letter) : '%ED%A0%80');
  return Array.from(toText(value), encode).join('');
}

/** HTTP has no form for a control character in a header. */
export const toHeader = (value) =>
  Buffer.from(toText(value))
    .toString('latin1')
    .replace(/[^\x20-\xff]|\x7f/g, '\t');
