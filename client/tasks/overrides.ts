import { rlLimits } from '../../domain/rl/limits.js';
import type { TaskOptions } from './options.js';
import type { EnvironmentTable } from './task-toml.js';

type Phase = 'agent' | 'verifier' | 'environmentBuild';

/** A phase's own multiplier takes the place of the general one. */
export function scaledSeconds(seconds: number, phase: Phase, options: TaskOptions): number {
  const multiplier = options[`${phase}TimeoutMultiplier`] ?? options.timeoutMultiplier ?? 1;
  return Math.min(rlLimits.seconds, seconds * multiplier);
}

export const overridden = (table: EnvironmentTable, options: TaskOptions): EnvironmentTable => ({
  ...table,
  cpus: options.overrideCpus ?? table.cpus,
  memory_mb: options.overrideMemoryMb ?? table.memory_mb ?? table.memory,
  storage_mb: options.overrideStorageMb ?? table.storage_mb ?? table.storage,
  memory: undefined,
  storage: undefined,
  build_timeout_sec: scaledSeconds(table.build_timeout_sec, 'environmentBuild', options),
});
