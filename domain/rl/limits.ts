/** docs/episodes.md, docs/inspecting.md, docs/mcp.md, docs/rollouts.md, docs/subtasks.md and docs/tasks.md list them. */
export const rlLimits = {
  tasksPerRollout: 100_000,
  groupSize: 64,
  concurrency: 10_240,
  buildConcurrency: 1024,
  /** What one workflow runs by itself. A larger rollout is cut into windows. */
  perWorkflow: { tasks: 20_000, concurrency: 512, buildConcurrency: 64 },
  tasksPerWindow: 10_000,
  /** Of the request that starts a rollout. */
  rolloutBodyBytes: 4 << 20,
  attempts: 10,
  steps: 10_000,
  commandsPerStep: 16,
  /** Linux allows 128 KiB in one variable, which is how a command reaches its shell. */
  commandBytes: 100 << 10,
  /** Of the policy `agent`, which is in the input of each episode. */
  agentCommandBytes: 16 << 10,
  /** Of an agent's calls, by the model's server, in a row. */
  refusals: 20,
  valuesPerCall: 200_000,
  instructionBytes: 256 << 10,
  actionBytes: 16 << 20,
  /** A larger action goes through the store, and only its name through Temporal. */
  inlineActionBytes: 16 << 10,
  outputBytes: 256 << 10,
  /** As JSON, of a step's result that goes through Temporal though its caller could read the store. */
  inlineResultBytes: 300,
  /** As JSON, of a step's result and of a policy's input. Temporal takes 2 MiB. */
  resultBytes: 1_700_000,
  /** As JSON, of a cause that a rollout hands from run to run. It may hold one for each of 512 groups. */
  carriedErrorBytes: 1000,
  /** A command that prints more is killed, so that it cannot fill the disk. */
  floodBytes: 256 << 20,
  trajectoryBytes: 48 << 20,
  expandedTokenIds: 20_000_000,
  branchCount: 64,
  /** Branchings and recoveries on the way from the reset to an episode. */
  depth: 1000,
  checkpoints: 200,
  /** Of those after steps, waiting for the store. Beyond either, a step takes none. */
  unsavedStepCheckpoints: { perSandbox: 64, perHost: 1024 },
  /** Nor does it with less than this free on its host's disk. */
  stepCheckpointSpareBytes: 1 << 30,
  /** Those that the store has, and one host keeps as well. */
  pinnedStepCheckpoints: 4096,
  recoveries: 8,
  /** Of the agent's time: how far behind its newest checkpoint an episode goes for its last try. */
  lastTryBackMs: 60_000,
  seconds: 30 * 86400,
  /** Of a task's tests, its solution, or an episode's artifacts. */
  bundleBytes: 48 << 20,
  bundleEntries: 10_000,
  /** For an image's HEALTHCHECK to pass, and for one run of it. */
  imageHealthSeconds: 600,
  /** Of a blame or a regrading. */
  gradesAtOnce: 64,
  regradesPerRollout: 32,
  diff: {
    /** Of one step's list of files. */
    listBytes: 60 << 20,
    listMs: 600_000,
    files: 2000,
    /** So many files, each up to this size, have their contents compared. */
    patches: 200,
    fileBytes: 64 << 10,
  },
  /** Checkpoints, or episodes' steps. The size of a rollout that has more is estimated from those. */
  measuredObjects: 1000,
  /** In a list that is not of one rollout. */
  listedEpisodes: 100_000,
  /** Its two ends, if it is longer. */
  verifierOutputBytes: { inGrade: 1500, stored: 256 << 10 },
  subtasks: 32,
  subtaskRulesBytes: 64 << 10,
  /** `listMs` is for all servers to start and list their tools. */
  mcp: {
    servers: 16,
    tools: 127,
    toolsBytes: 256 << 10,
    answerBytes: 8 << 20,
    listMs: 300_000,
    requestsPerMinute: 60,
    strayLines: 1000,
  },
  skills: { count: 128, fileBytes: 1 << 20, frontMatterBytes: 16 << 10, textLength: 1024 },
  rewardFileBytes: 4 << 10,
  messageLength: 2000,
} as const;
