export const mountModes = ['shared', 'read-only', 'copy-on-write'] as const;
export type MountMode = (typeof mountModes)[number];

/** A volume in a sandbox. Forks have their parent's. */
export interface Mount {
  readonly volumeId: string;
  readonly name: string;
  readonly path: string;
  readonly mode: MountMode;
  /** The volume as it was when the mount was made. A shared mount has none, and sees every change. */
  readonly version?: string;
}
