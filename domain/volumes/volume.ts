import { z } from 'zod';
import { type MountMode, mountModes } from './mount.js';

export const volumeLimits = {
  perTeam: 1000,
  mountsPerSandbox: 16,
  bytes: 2 ** 40,
  entries: 1_000_000,
  fileBytes: 64 * 2 ** 30,
  nameBytes: 255,
  pathBytes: 4095,
  listDepth: 10,
  listedEntries: 100_000,
  /** Well within the day for which collection spares a new object (storage/collection/volumes.ts). */
  transferMs: 6 * 3600_000,
  transfersAtOnce: 32,
  transfersWaiting: 1024,
  tokenMs: 7 * 24 * 3600_000,
} as const;

export const volumeNameSchema = z.string().regex(/^[\w-]{1,128}$/, 'must be 1 to 128 letters, digits, _ and -');

const pathSchema = z
  .string()
  .max(255)
  .regex(/^(\/(?!\.\.?(\/|$))[^/\0]+)+$/, 'must be absolute and normalised, and not /')
  .refine((path) => !/^\/(proc|sys|dev|\.coppice)(\/|$)/.test(path), "is a folder of the guest's system");

/** E2B's SDKs send only a name and a path, so the name can give the mode. */
const modeOfSuffix: Readonly<Record<string, MountMode>> = { ro: 'read-only', cow: 'copy-on-write' };

function mountsWith(usual: MountMode) {
  const mount = z
    .object({
      name: z.string().regex(/^[\w-]{1,128}(:(ro|cow))?$/, "must be a volume's name, with :ro or :cow if need be"),
      path: pathSchema,
      mode: z.enum(mountModes).optional(),
    })
    .refine(({ name, mode }) => !mode || !name.includes(':'), 'gives its mode twice')
    .transform(({ name: given, path, mode = usual }) => {
      const [name = '', suffix = ''] = given.split(':');
      return { name, path, mode: modeOfSuffix[suffix] ?? mode };
    })
    .pipe(z.object({ name: z.string(), path: z.string(), mode: z.enum(mountModes) }));
  return z
    .array(mount)
    .max(volumeLimits.mountsPerSandbox)
    .refine((mounts) => new Set(mounts.map(({ path }) => path)).size === mounts.length, 'uses a path twice');
}

export const mountsSchema = mountsWith('shared');
export type MountRequest = z.output<typeof mountsSchema>[number];

export const taskMountsSchema = mountsWith('read-only').refine(
  (mounts) => mounts.every(({ mode }) => mode !== 'shared'),
  {
    error: "a task's mount must be read-only or copy-on-write, or its episodes could affect each other",
  },
);
