import { ignore } from '../../domain/async.js';
import { CoppiceError } from '../../domain/errors.js';
import type { Keys } from '../../domain/keys.js';
import { actionOf, nothingRun, toolName } from '../../domain/rl/actions.js';
import { isObject, parseJson } from '../../domain/rl/any-json.js';
import type { Observation } from '../../domain/rl/episode.js';
import { rlLimits } from '../../domain/rl/limits.js';
import type { Action, StepCall, StepDone, TaskCall, VerifierResult } from '../../domain/rl/messages.js';
import { taskAt } from '../../domain/rl/subtasks.js';
import type { Environment, Task } from '../../domain/rl/task.js';
import type { Sealed } from '../../domain/templates/template.js';
import type { RlCatalog } from '../../storage/rl/rl-catalog.js';
import { stepDoneOf, turnId } from '../../storage/rl/step-store.js';
import type { LiveSandbox } from '../sandboxes/live-sandbox.js';
import type { Sandboxes } from '../sandboxes/sandboxes.js';
import { collect } from './collect.js';
import { serversOf } from './mcp/servers.js';
import { type Job, Shell } from './shell.js';
import { findSkills } from './skills.js';
import type { StepCheckpoints } from './step-checkpoints.js';
import { clearFolder, openFolder, putEntries } from './transfers.js';
import { blamingGuest, judge, verifierLogs } from './verifier-result.js';

export const verifierJobOf = ({ sandbox }: Shell, { command, user, timeoutSeconds }: Task['verifier']): Job => ({
  key: `${sandbox.sandboxId} verify`,
  command,
  user,
  timeoutMs: 1000 * timeoutSeconds,
  outputBytes: rlLimits.verifierOutputBytes.stored,
  outputPath: `${verifierLogs}/test-stdout.txt`,
});

const keyOfCall = (path: StepCall['path'], at: number): string => `${turnId(path, path.length)} ${at}`;

/** Takes a task's steps and runs its verifier, in sandboxes of this host. Every call may be repeated. */
export class TaskRunner {
  constructor(
    private readonly sandboxes: Sandboxes,
    private readonly rl: RlCatalog,
    private readonly keys: Keys,
    private readonly checkpoints: StepCheckpoints,
  ) {}

  #unseal(env: Sealed | undefined): Record<string, string> {
    return env ? this.keys.unseal(env) : {};
  }

  /** What the guest has done since may rest on a failed read. So it counts as lost, and the episode goes back. */
  requireSoundVolumes(sandbox: LiveSandbox): void {
    if (sandbox.volumeFault === undefined) return;
    this.sandboxes.lose(sandbox, `its ${sandbox.volumeFault}`);
    throw new CoppiceError('VmLost', `The VM was lost: its ${sandbox.volumeFault}`);
  }

  async open({
    sandboxId,
    placement,
    taskId,
    phase,
    subtask,
  }: TaskCall): Promise<{ task: Task; environment: Environment; shell: Shell }> {
    const task = taskAt(await this.rl.tasks.get(taskId), subtask);
    const sandbox = this.sandboxes.find(sandboxId);
    if (sandbox?.placement.epoch !== placement.epoch) {
      throw new CoppiceError('VmLost', `The VM of sandbox ${sandboxId} is gone`);
    }
    await sandbox.guest.ready;
    this.requireSoundVolumes(sandbox);
    const environment = (phase === 'verifier' && task.verifier.environment) || task.environment;
    const workdir = environment.workdir ?? sandbox.defaults.workdir;
    return { task, environment, shell: new Shell(sandbox, workdir, this.#unseal(environment.env)) };
  }

  async #put(shell: Shell, folder: string, files: string | undefined): Promise<void> {
    if (files !== undefined) await putEntries(shell, folder, await this.rl.bundles.read(files));
  }

  /** Gives the briefing's name in the store. */
  async survey(call: TaskCall, listsTools: boolean): Promise<string> {
    const { task, shell } = await this.open(call);
    const servers = listsTools ? serversOf(task, this.keys) : [];
    const tools = servers.length === 0 ? undefined : await (await import('./mcp/tools.js')).listTools(shell, servers);
    return this.rl.addBriefing({ skills: await findSkills(shell.files, task.skillsDir), tools });
  }

  async #actionOf({ source, path }: StepCall, task: Task, shell: Shell): Promise<Action> {
    if ('action' in source) return source.action;
    if ('decision' in source) return actionOf(source.decision, path.length);
    if ('actionId' in source) return this.rl.readAction(source.actionId);
    if (!task.solution) {
      throw new CoppiceError('PolicyFailed', `Task ${task.name} has no solution for the oracle to run`);
    }
    // A repeat must not write over a script that is running.
    if (!shell.hasStarted({ key: keyOfCall(path, 0), command: task.solution.command })) {
      await this.#put(shell, '/solution', task.solution.files);
    }
    return { calls: [{ id: 'solution', name: toolName, command: task.solution.command }] };
  }

  async #take(call: StepCall) {
    const { task, shell } = await this.open(call);
    const { path, source, outputBytes } = call;
    await this.checkpoints.beforeStep(shell.sandbox, path.length);
    const action = await this.#actionOf(call, task, shell);
    // As in Harbor, the oracle has a bash of its own, which asks no questions while it installs.
    const isOracle = 'solution' in source;
    const variables = isOracle ? { DEBIAN_FRONTEND: 'noninteractive', ...this.#unseal(task.solution?.env) } : {};
    const jobs: Job[] = [];
    const observations: Observation[] = [];
    let spentMs = 0;
    for (const [at, { command, fault = '', mcp, arguments: text = '' }] of action.calls.entries()) {
      const timeoutMs = Math.min(call.timeoutMs, call.budgetMs - spentMs);
      const server = mcp && serversOf(task, this.keys).find(({ name }) => name === mcp.server);
      if (server && timeoutMs > 0) {
        const given = parseJson(text);
        const asked = {
          // The guest can write the record of a call, and must not know the next one's key.
          key: this.keys.digest(keyOfCall(path, at)),
          tool: mcp.tool,
          arguments: isObject(given) ? given : {},
          timeoutMs,
          outputBytes,
        };
        const seen = await (await import('./mcp/tools.js')).callTool(shell, server, at, asked);
        observations.push(seen);
        spentMs += seen.durationMs;
        continue;
      }
      if (command === undefined || timeoutMs <= 0) {
        observations.push({ ...nothingRun, output: fault, exitCode: 2, timedOut: (command ?? mcp) !== undefined });
        continue;
      }
      const job = {
        key: keyOfCall(path, at),
        command,
        user: task.agent.user,
        variables,
        timeoutMs,
        outputBytes,
        keepsState: !isOracle,
      };
      const seen = await shell.run(job);
      jobs.push(job);
      observations.push(seen);
      spentMs += seen.durationMs;
    }
    this.requireSoundVolumes(shell.sandbox);
    const turn = await this.rl.steps.append(path, action, observations);
    await Promise.all(jobs.map((job) => shell.forget(job)));
    if ('actionId' in source) await this.rl.scratch.delete(source.actionId).catch(ignore);
    return turn;
  }

  async step(call: StepCall): Promise<StepDone> {
    const { path, checkpointFor } = call;
    const turn = (await this.rl.steps.find(path, path.length)) ?? (await this.#take(call));
    return {
      ...stepDoneOf(turn, call),
      snapshot: checkpointFor === undefined ? undefined : await this.checkpoints.afterStep(call, checkpointFor),
    };
  }

  /** In the fork of the agent's sandbox. Gives the artifacts' name in the store if the verifier is a separate one. */
  async collect(call: TaskCall): Promise<{ artifactsId?: string; fault?: string }> {
    const { task, shell } = await this.open(call);
    const isLast = (call.subtask ?? 0) + 1 >= (task.subtasks?.length ?? 0);
    return blamingGuest(async () => {
      const bundle = await collect(shell, task.verifier, isLast);
      this.requireSoundVolumes(shell.sandbox);
      return bundle ? { artifactsId: await this.rl.scratch.put(bundle.encode()) } : {};
    });
  }

  /** Whatever was at the paths of the tests and the rewards is removed first, a link in their place included. */
  async placeTests(call: TaskCall, artifactsId?: string): Promise<{ fault?: string }> {
    const { task, shell } = await this.open(call);
    const remove = (path: string) => clearFolder(shell, path);
    return blamingGuest(async () => {
      await this.#put(shell, '/', artifactsId);
      await Promise.all([verifierLogs, ...(task.verifier.files === undefined ? [] : ['/tests'])].map(remove));
      const logs = openFolder(verifierLogs);
      const tests = task.verifier.files === undefined ? [] : await this.rl.bundles.read(task.verifier.files);
      await putEntries(shell, '/', [logs, ...tests.map((entry) => ({ ...entry, path: `/tests/${entry.path}` }))]);
      await this.#put(shell, '/tests', task.verifier.correctedFiles);
      return {};
    });
  }

  async verify(call: TaskCall, episodeId?: string): Promise<VerifierResult> {
    const { task, shell } = await this.open(call);
    const seen = await shell.run({
      ...verifierJobOf(shell, task.verifier),
      variables: this.#unseal(task.verifier.env),
    });
    const result = await judge(shell, seen, task.verifier);
    this.requireSoundVolumes(shell.sandbox);
    return { ...result, ...(await this.rl.verifierOutputs.put(episodeId, seen.output)) };
  }
}
