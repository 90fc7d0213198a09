/** The headers that a host sets in a guest's HTTPS requests: E2B's `network.rules`. */
import { z } from 'zod';
import { jsonBytes } from '../json.js';
import type { Keys } from '../keys.js';
import { isDomain } from '../sandbox/network.js';
import { type Team, teamName, teamOfName } from '../teams/names.js';
import type { Sealed } from '../templates/template.js';

export const ruleLimits = {
  hosts: 10,
  hostLength: 128,
  headers: 20,
  nameLength: 64,
  valueLength: 2048,
  bytes: 32 << 10,
} as const;

/** Gives a secret's name, or `v2.` and its random id. */
export const placeholderPattern = /\$\{e2b\.secrets\.([\w-]{1,128}|v2\.[\w-]{1,128})\}/g;
export const randomPrefix = 'v2.';

export const placeholderOf = (reference: string): string => `\${e2b.secrets.${reference}}`;

export const hasRandomPlaceholder = (value: string): boolean => value.includes(`\${e2b.secrets.${randomPrefix}`);

/** They say where a request goes or where it ends. */
const fixedHeaders = new Set(['host', 'content-length', 'transfer-encoding', 'connection', 'upgrade', 'expect']);

const nameSchema = z
  .string()
  .max(ruleLimits.nameLength)
  .regex(/^[\w!#$%&'*+.^`|~-]+$/, 'is no name of a header')
  .refine((name) => !fixedHeaders.has(name.toLowerCase()), 'is a header that no rule may set');

export const headerText = z.regex(/^[\t -~\x80-\uffff]*$/, 'may hold no line break or other control character');

const valueSchema = z
  .string()
  .max(ruleLimits.valueLength)
  .check(headerText)
  .refine((value) => !value.replace(placeholderPattern, '').includes('${e2b.'), {
    error: 'has a placeholder that is not ${e2b.secrets.<name>}; Coppice does not support identity tokens',
  });

const areDistinct = (names: string[]): boolean =>
  new Set(names.map((name) => name.toLowerCase())).size === names.length;

const headersSchema = z
  .record(nameSchema, valueSchema)
  .refine(
    (headers) => Object.keys(headers).length <= ruleLimits.headers,
    `may have at most ${ruleLimits.headers} headers`,
  )
  .refine((headers) => areDistinct(Object.keys(headers)), 'names a header twice');

const hostSchema = z
  .string()
  .max(ruleLimits.hostLength)
  .refine((host) => host !== '*' && isDomain(host), 'must be a domain or *.domain');

const ruleSchema = z.object({ transform: z.object({ headers: headersSchema.optional() }).optional() });

export const headerRulesSchema = z
  .record(hostSchema, z.array(ruleSchema).max(1))
  .refine((rules) => Object.keys(rules).length <= ruleLimits.hosts, `may have at most ${ruleLimits.hosts} hosts`)
  .refine((rules) => areDistinct(Object.keys(rules)), 'names a host twice')
  .refine((rules) => jsonBytes(rules) <= ruleLimits.bytes, `may have at most ${ruleLimits.bytes} bytes`);
export type HeaderRules = z.infer<typeof headerRulesSchema>;

export interface TeamRules {
  /** Whose secrets the placeholders name. */
  readonly team: Team;
  readonly rules: HeaderRules;
}

/** A value may be a credential itself. The team is inside the seal, so no other can use these rules for its secrets. */
export function sealRules(keys: Keys, team: Team, rules: HeaderRules = {}): Sealed | undefined {
  const byHost = Object.entries(rules).map(([host, rule]) => [host.toLowerCase(), rule]);
  if (byHost.length === 0) return undefined;
  return keys.seal({ team: teamName(team), rules: JSON.stringify(Object.fromEntries(byHost)) });
}

export function openRules(keys: Keys, sealed: Sealed): TeamRules {
  const { team = '', rules = '' } = keys.unseal(sealed);
  return { team: teamOfName(team), rules: JSON.parse(rules) as HeaderRules };
}

/** Those of the host itself, or else of the longest wildcard that covers it. Nothing if it has no rule. */
export function headersFor(rules: HeaderRules, name: string): Readonly<Record<string, string>> | undefined {
  const wildcards = Object.keys(rules).filter((host) => host.startsWith('*') && name.endsWith(host.slice(1)));
  const host = Object.hasOwn(rules, name) ? name : wildcards.sort((a, b) => b.length - a.length)[0];
  return host === undefined ? undefined : (rules[host]?.[0]?.transform?.headers ?? {});
}

/** Whoever knows a value with a random placeholder can use its secret, so those are left out. */
export function shownRules(rules: HeaderRules): HeaderRules {
  const shown = (headers: Record<string, string> = {}) =>
    Object.fromEntries(Object.entries(headers).filter(([, value]) => !hasRandomPlaceholder(value)));
  const byHost = Object.entries(rules).map(([host, ofHost]) => [
    host,
    ofHost.map(({ transform }) => ({ transform: transform && { headers: shown(transform.headers) } })),
  ]);
  return Object.fromEntries(byHost) as HeaderRules;
}
