export const dayMs = 24 * 3600_000;

/** docs/templates.md lists these. */
export const buildLimits = {
  steps: 256,
  recipeBytes: 512 << 10,
  /** The kernel takes no more than 128 KiB in one argument. */
  argumentBytes: 100 << 10,
  uploadBytes: 16 * 2 ** 30,
  uploadsAtOnce: 16,
  uploadsWaiting: 1024,
  uploadUrlMs: 6 * 3600_000,
  imageMb: 64 << 10,
  minFreeDiskMb: 512 << 10,
  /** Free on every disk that is made from an image, beyond what the build asks for. */
  workingDiskMb: 8 << 10,
  /** A Dockerfile's extra space is rounded up to this, so that builds which ask for about as much share steps. */
  diskStepMb: 10 << 10,
  /** An image's disk has room for one of these, so that images of about one size share their layers. */
  imageClassesMb: [4 << 10, 16 << 10, 64 << 10],
  /** For another host that is making the same layer. */
  layerWaitMs: 1200_000,
  /** Besides the platform that it was built on. */
  bootsPerBuild: 4,
  imagesPerDockerfile: 32,
  pullsAtOnce: 2,
  /** For another build with the same first steps, which may be in its own last ones by then. */
  sharingWaitMs: 120_000,
  stepMs: 2 * 3600_000,
  readyMs: 600_000,
  roomWaitMs: 600_000,
  attempts: 8,
  logLines: 20_000,
  logLineCharacters: 2000,
  /** How long cached steps and uploads are kept after their last use, and logs after their build. */
  keepMs: 7 * dayMs,
  /** Harbor starts one build for each trial and creates by build id, so new builds outlast the loss of their tag. */
  recentUntaggedBuilds: 256,
} as const;
