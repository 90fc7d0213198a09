import { z } from 'zod';
import { sealedSchema } from '../templates/template.js';
import { headerText } from './header-rules.js';

export const secretLimits = { perTeam: 1000, valueBytes: 8192, metadataEntries: 32, metadataBytes: 8192 } as const;

export const secretIdPrefix = 'sec_';

const textOf = (maxBytes: number) =>
  z.string().refine((text) => Buffer.byteLength(text) <= maxBytes, `may have at most ${maxBytes} bytes`);

export const secretNameSchema = z
  .string()
  .regex(/^[\w-]{1,128}$/, 'must be 1 to 128 letters, digits, _ and -')
  .toLowerCase()
  .refine((name) => !name.startsWith(secretIdPrefix), `may not start with ${secretIdPrefix}, as ids do`);

/** Its one use is in a header. */
export const secretValueSchema = textOf(secretLimits.valueBytes).min(1).check(headerText);

export const secretMetadataSchema = z
  .record(textOf(128), textOf(1024))
  .refine((map) => Object.keys(map).length <= secretLimits.metadataEntries, {
    error: `may have at most ${secretLimits.metadataEntries} entries`,
  })
  .refine((map) => Buffer.byteLength(Object.entries(map).flat().join('')) <= secretLimits.metadataBytes, {
    error: `may have at most ${secretLimits.metadataBytes} bytes`,
  });

export const secretSchema = z.object({
  id: z.string(),
  name: z.string(),
  version: z.int(),
  metadata: z.record(z.string(), z.string()),
  createdAt: z.iso.datetime(),
  updatedAt: z.iso.datetime(),
  /** Holds `value`. Earlier versions are not kept. */
  content: sealedSchema,
  /** If it has one, rules reach it only by this, and not by its name. */
  randomId: z.string().optional(),
});
export type Secret = z.infer<typeof secretSchema>;
