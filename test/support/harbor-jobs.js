/** Runs Harbor's own command against a test cluster. */
import { existsSync, readdirSync, readFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { findHarbor } from './long-tools.js';
import { Child, repository } from './processes.js';
import { pythonVariables } from './python.js';

export const harborVariables = (cluster, variables) =>
  pythonVariables(cluster, {
    HARBOR_TELEMETRY: '0',
    LITELLM_LOCAL_MODEL_COST_MAP: 'True',
    HOME: cluster.dataDir,
    ...variables,
  });

let jobs = 0;

/** `harbor run` with the oracle. */
export class HarborJob extends Child {
  constructor(cluster, flags, variables) {
    const folder = join(cluster.dataDir, 'jobs', String(jobs++));
    const command = [join(findHarbor(), '../harbor'), 'run', '-a', 'oracle', '-o', folder, '--yes', ...flags];
    super(command, harborVariables(cluster, variables), { cwd: repository });
    this.folder = folder;
  }

  /** Once it has ended. `outcome` is the reward, or the exception. */
  async trials() {
    const { status, stdout, stderr } = await this.closed;
    if (status !== 0 || !existsSync(this.folder)) throw new Error(`Harbor exited with ${status}:\n${stdout}${stderr}`);
    return readdirSync(this.folder, { recursive: true })
      .filter((path) => /^[^/]+\/[^/]+\/result\.json$/.test(path))
      .map((path) => {
        const read = (name) => readFileSync(join(this.folder, dirname(path), name), 'utf8');
        const { task_name: name, exception_info: error, verifier_result: result } = JSON.parse(read('result.json'));
        const outcome = error ? `${error.exception_type}: ${error.exception_message}` : result.rewards.reward;
        return { name, outcome, read };
      });
  }
}
