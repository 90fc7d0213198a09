/** The limits that a caller can meet. docs/api.md lists them. */
export const limits = {
  /** Each keeps its VM's dirty memory until it has drained. */
  holdersPerHost: 8,
  forkCount: 100,
  timeoutSeconds: 366 * 24 * 3600,
  metadataBytes: 16 << 10,
  environmentBytes: 64 << 10,
  controlBodyBytes: 1 << 20,
  jsonDepth: 100,
  /** Temporal's 2 MiB, less room for what it adds. */
  payloadBytes: (2 << 20) - 1024,
  /** Of an error's message in an answer. */
  messageLength: 4000,
  /** Of one in a history, where it may be sealed, and so eight times as long. */
  failureLength: 32 << 10,
  sandboxesForUnnamedUrls: 5000,
  signedUrlsWaiting: 256,
  pageSize: 100,
  queuedCallsPerSandbox: 256,
  queuedCreates: 4096,
  idempotencyKeysPerSandbox: 64,
  recoveriesShown: 16,
  minCheckpointSeconds: 1,
  tagsPerTemplate: 256,
  untaggedBuildsPerTemplate: 4,
} as const;
