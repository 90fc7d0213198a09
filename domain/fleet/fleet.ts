import { z } from 'zod';
import { hostIdSchema, idSchema, platformSchema } from './machine.js';

/** What a host says of itself, several times in each lease. */
export const hostReportSchema = z.object({
  hostId: hostIdSchema,
  /** Rises each time the host comes back from having its lease revoked. */
  generation: z.int(),
  beat: z.int(),
  reportedAt: z.number(),
  leaseMs: z.number(),
  url: z.string(),
  platform: platformSchema,
  memory: z.object({ capacityMb: z.number(), usedMb: z.number(), promisedMb: z.number(), roomMb: z.number() }),
  sandboxes: z.int(),
  /** Steps of builds under way, pulls included. */
  builds: z.int().optional(),
  cpus: z.int().optional(),
  cache: z.object({
    usedMb: z.number(),
    limitMb: z.number(),
    snapshotIds: z.array(idSchema),
    /** The layers of images that it has lately used. */
    layerIds: z.array(idSchema).optional(),
  }),
  snapshotsNotDurable: z.int(),
  /** Hosts are upgraded last, so this also says that every API waits for a fork's children (api/births.ts). */
  takesHints: z.boolean().optional(),
  /** Its lease counts from the start of this report, unless it has told its watch that it renews through Temporal. */
  renewsByReport: z.boolean().optional(),
});
export type HostReport = z.infer<typeof hostReportSchema>;

/** What the cluster has decided about a host. */
export const hostStandingSchema = z.object({
  /** Generations up to this one may not renew their lease. */
  revokedGeneration: z.int(),
  /** Generations up to this one are known to have stopped their VMs. */
  lostGeneration: z.int(),
  draining: z.boolean(),
});
export type HostStanding = z.infer<typeof hostStandingSchema>;
export const goodStanding: HostStanding = { revokedGeneration: 0, lostGeneration: 0, draining: false };

export type Host = HostReport & HostStanding;

/** What a host's watch is told when the host has stopped reporting. */
export interface Silence {
  readonly beat: number;
  /** That report has been in the store for at least this long. */
  readonly quietMs: number;
}

export interface WatchSignals {
  /** From the survey of the fleet: something about the host has changed. */
  look: Silence | null;
  /** From the host: it begins or ends a time in which it renews its lease through Temporal. */
  renewsThroughTemporal: { readonly token: string; readonly isOver: boolean };
}
