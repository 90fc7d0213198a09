/** A sandbox's outbound rules, with E2B's meaning: whatever is allowed beats whatever is denied. */
import { z } from 'zod';
import type { Sealed } from '../templates/template.js';

export interface Egress {
  /** Addresses, ranges, domains and wildcards. */
  readonly allowOut: readonly string[];
  /** Addresses and ranges. */
  readonly denyOut: readonly string[];
  /** Allowed too, while `allowOut` has a domain. */
  readonly dnsServers?: readonly string[];
  /** See domain/secrets/header-rules.ts. */
  readonly headerRules?: Sealed;
}

export const everywhere = '0.0.0.0/0';
export const networkLimits = { rules: 1024, bytes: 32 << 10 } as const;

const rangeSchema = z.union([z.ipv4(), z.ipv6(), z.cidrv4(), z.cidrv6()], 'must be an IP address or a CIDR range');
/** The last label has a letter, so that a mistyped address is not taken for a name. */
const domainPattern = /^(?=.{1,253}$)(\*|(\*\.)?([\w-]{1,63}\.)*(?=\d*[a-z_-])[\w-]{1,63})$/i;

export const isDomain = (entry: string): boolean => domainPattern.test(entry);

export const deniesAll = (egress: Egress | undefined): boolean =>
  egress?.denyOut.some((range) => /^[\d.]+\/0$/.test(range)) ?? false;

/** `*.example.com` covers names at any depth below it, and not `example.com` itself. */
export function allowsName(egress: Egress | undefined, name: string): boolean {
  return (egress?.allowOut ?? []).some((entry) => {
    const domain = entry.toLowerCase();
    return isDomain(domain) && (domain.startsWith('*') ? name.endsWith(domain.slice(1)) : name === domain);
  });
}

const allowedSchema = z
  .string()
  .refine(
    (entry) => isDomain(entry) || rangeSchema.safeParse(entry).success,
    'must be an IP address, a CIDR range, a domain or *.domain',
  );

export const egressSchema = z
  .object({
    allowOut: z.array(allowedSchema).max(networkLimits.rules).default([]),
    denyOut: z.array(rangeSchema).max(networkLimits.rules).default([]),
    dnsServers: z.array(z.ipv4()).max(16).optional(),
  })
  .refine((egress) => JSON.stringify(egress).length <= networkLimits.bytes, {
    error: `the network rules may have at most ${networkLimits.bytes} bytes`,
  })
  .refine((egress) => deniesAll(egress) || !egress.allowOut.some(isDomain), {
    path: ['allowOut'],
    error: `a domain can be allowed only while denyOut has ${everywhere}`,
  });

/** Of the operator: a range that guests may reach although it is private, or one port of it. */
export const allowanceSchema = z
  .string()
  .transform((entry) => {
    const [, range = entry, port] = /^(.*):(\d+)$/.exec(entry.trim()) ?? [undefined, entry.trim()];
    return { range, port: port === undefined ? undefined : Number(port) };
  })
  .pipe(z.object({ range: z.union([z.ipv4(), z.cidrv4()]), port: z.int().min(1).max(65535).or(z.undefined()) }));
export type Allowance = z.infer<typeof allowanceSchema>;

export const allowancesOf = (setting: string | undefined): Allowance[] =>
  setting?.split(',').map((entry) => allowanceSchema.parse(entry)) ?? [];
