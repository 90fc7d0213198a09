import { existsSync, rmSync } from 'node:fs';
import { join } from 'node:path';

export const crashPointNames = [
  'capture-begun',
  'capture-frozen',
  'capture-copied',
  'capture-taken',
  'capture-child-started',
  'capture-restored',
  'capture-done',
  'vm-attached',
  'vm-loaded',
  'vm-recorded',
] as const;

export type CrashPoint = (name: (typeof crashPointNames)[number] | 'agent-answered') => void;

/** For fault tests: a file named after a point, in COPPICE_CRASH_POINTS, kills the worker there once. */
export const crashPointsIn =
  (folder: string | undefined): CrashPoint =>
  (name) => {
    if (folder === undefined || !existsSync(join(folder, name))) return;
    rmSync(join(folder, name));
    process.kill(process.pid, 'SIGKILL');
  };
