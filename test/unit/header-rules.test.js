import assert from 'node:assert/strict';
import { test } from 'node:test';
import { checked } from '../../dist/domain/checked.js';
import { headerRulesSchema, headersFor } from '../../dist/domain/secrets/header-rules.js';

const setting = (headers) => [{ transform: { headers } }];

test('an exact host wins, then the longest wildcard, which does not cover its apex', () => {
  const rules = Object.fromEntries(['*.a.test', '*.b.a.test', 'c.b.a.test'].map((host) => [host, setting({ host })]));
  const winners = ['a.test', 'xa.test', 'b.a.test', 'x.y.b.a.test', 'c.b.a.test', 'constructor'].map(
    (name) => headersFor(rules, name)?.host,
  );
  assert.deepEqual(winners, [undefined, undefined, '*.a.test', '*.b.a.test', 'c.b.a.test', undefined]);
});

test('a bad rule is refused with the cause, and never with its value', () => {
  const many = (count, name, value) =>
    Object.fromEntries(Array.from({ length: count }, (_, at) => [`${name}${at}`, value]));
  for (const [rules, cause] of [
    [{ '*': [] }, /domain/],
    [{ 'a.test': [], 'A.test': [] }, /host twice/],
    [many(11, 'host', []), /10 hosts/],
    [{ 'a.test': setting(many(21, 'x', 'hush')) }, /20 headers/],
    [{ 'a.test': setting({ x: 'hush\r\ny: z' }) }, /line break/],
    [{ 'a.test': setting({ x: 'hush ${e2b.secrets.no good}' }) }, /placeholder/],
    [{ 'a.test': setting({ x: '${e2b.identity.tokens.aws}' }) }, /identity tokens/],
    [{ 'a.test': setting({ x: 'hush', X: 'hush' }) }, /header twice/],
    [{ 'a.test': setting({ Host: 'hush' }) }, /no rule may set/],
  ]) {
    assert.throws(
      () => checked(headerRulesSchema, rules),
      ({ message }) => cause.test(message) && !message.includes('hush'),
      String(cause),
    );
  }
});
