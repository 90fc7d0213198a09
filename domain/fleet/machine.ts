import { z } from 'zod';

export const idSchema = z.string().regex(/^[a-z0-9]{1,64}$/);
export const hostIdSchema = z.string().regex(/^[a-z0-9][a-z0-9.-]{0,62}$/, 'must be lowercase letters, digits, . or -');

/** The VMMs. host/vmm/driver.ts says how to add one. */
export const driverNames = ['firecracker', 'qemu'] as const;
export type DriverName = (typeof driverNames)[number];

/** What a host has, or what a snapshot was taken on. */
export const platformSchema = z.object({
  driver: z.enum(driverNames),
  vmmVersion: z.string(),
  /** `emulated`, or the processor's vendor, family and model. */
  cpu: z.string(),
  /** The processor's. Skylake and Cascade Lake differ in nothing else. Absent under emulation, and in old records. */
  stepping: z.string().optional(),
  /** The series, such as `6.1`, whose KVM shaped the saved state. Absent likewise. */
  hostKernel: z.string().optional(),
});
export type Platform = z.infer<typeof platformSchema>;

export const sizeSchema = z.object({
  cpuCount: z.int().min(1).max(32),
  memoryMb: z
    .int()
    .min(128)
    .max(1 << 20),
  diskMb: z
    .int()
    .min(1)
    .max(1 << 22),
});
export type Size = z.infer<typeof sizeSchema>;

export const machineSchema = sizeSchema.extend({ platform: platformSchema });
export type Machine = z.infer<typeof machineSchema>;

export const snapshotRefSchema = z.object({
  snapshotId: idSchema,
  /** Where it was taken or last used: the only host that has it until it is durable. */
  hostId: hostIdSchema,
  takenAt: z.number(),
  /** Of a template's: the last few layers of its image, each a snapshot of a disk, lowest first. They guide placement. */
  layerIds: z.array(idSchema).optional(),
});
export type SnapshotRef = z.infer<typeof snapshotRefSchema>;

export const durabilitySchema = z.enum(['held', 'local', 'durable']);
export type Durability = z.infer<typeof durabilitySchema>;

export function describePlatform({ driver, vmmVersion, cpu, stepping, hostKernel }: Platform): string {
  const details = [cpu, stepping && `stepping ${stepping}`, hostKernel && `Linux ${hostKernel}`];
  return `${driver} ${vmmVersion} (${details.filter(Boolean).join(', ')})`;
}

/** In all but stepping and kernel. To ask where a snapshot may go, use `canRestore`. */
export const samePlatform = (a: Platform, b: Platform): boolean =>
  a.driver === b.driver && a.vmmVersion === b.vmmVersion && a.cpu === b.cpu;

/** What either side does not say is no obstacle, so old snapshots and hosts of an old release go on as they did. */
export function processorAndKernelFit(host: Platform, taken: Platform): boolean {
  if (host.stepping && taken.stepping && host.stepping !== taken.stepping) return false;
  if (!host.hostKernel || !taken.hostKernel) return true;
  return host.hostKernel.localeCompare(taken.hostKernel, 'en', { numeric: true }) >= 0;
}

/** Not symmetric: a newer kernel restores what an older one took, and not the reverse. */
export const canRestore = (host: Platform, taken: Platform): boolean =>
  samePlatform(host, taken) && processorAndKernelFit(host, taken);
