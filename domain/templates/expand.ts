import { CoppiceError } from '../errors.js';
import { limits } from '../limits.js';

/** A fallback may itself name variables, one level deep. */
const reference = /\\\$|\$([A-Za-z_]\w*)|\$\{([A-Za-z_]\w*)(?:(:?[-+])((?:\$\{\w+\}|[^{}])*))?\}/g;

/** The first `${…}` that `expand` would leave as text. */
export const unsupportedReferenceIn = (text: string): string | undefined =>
  /\$\{[^}]*\}?/.exec(text.replace(reference, ' '))?.[0];

/** Replaces `$A`, `${A}`, `${A:-b}` and `${A:+b}` as a Dockerfile does. `\$` is a dollar sign. Nothing is run. */
export function expand(text: string, variables: Readonly<Record<string, string>>): string {
  let length = 0;
  const valueOf = (name: string | undefined, operator: string | undefined, word: string): string => {
    if (name === undefined) return '$';
    const value = Object.hasOwn(variables, name) ? variables[name] : undefined;
    if (operator === undefined) return value ?? '';
    const isSet = operator.startsWith(':') ? Boolean(value) : value !== undefined;
    if (operator.endsWith('+')) return isSet ? expand(word, variables) : '';
    return isSet ? (value ?? '') : expand(word, variables);
  };
  return text.replace(reference, (_all, ...[bare, braced, operator, word]: (string | undefined)[]) => {
    const value = valueOf(bare ?? braced, operator, word ?? '');
    length += value.length;
    if (length > limits.environmentBytes) {
      throw new CoppiceError('BadRequest', `A value may expand to at most ${limits.environmentBytes} bytes`);
    }
    return value;
  });
}
