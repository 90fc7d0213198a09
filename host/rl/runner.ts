import { posix } from 'node:path';
import { ignore } from '../../domain/async.js';
import { CoppiceError, messageOf } from '../../domain/errors.js';
import type { Keys } from '../../domain/keys.js';
import { actionOf, nothingRun, observationText, resultOf, toolName, withinPayload } from '../../domain/rl/actions.js';
import type { Observation } from '../../domain/rl/episode.js';
import { rlLimits } from '../../domain/rl/limits.js';
import type { Action, StepCall, StepDone, TaskCall, VerifierResult } from '../../domain/rl/messages.js';
import type { Environment, Task } from '../../domain/rl/task.js';
import type { Sealed } from '../../domain/templates/template.js';
import type { Entry } from '../../storage/rl/bundles.js';
import type { RlCatalog } from '../../storage/rl/rl-catalog.js';
import { sizeOfTurn, turnId } from '../../storage/rl/step-store.js';
import { root } from '../guest/conventions.js';
import type { Sandboxes } from '../sandboxes/sandboxes.js';
import { unsealRunSettings } from '../templates/container.js';
import { startEntrypoint } from './entrypoint.js';
import { awaitHealth, imageHealthcheckOf } from './healthchecks.js';
import { keeperFolder } from './keeper.js';
import { type Job, Shell } from './shell.js';
import type { StepCheckpoints } from './step-checkpoints.js';
import { putEntries, takeArtifacts, unlessGuestError } from './transfers.js';
import { blamingGuest, isGuestsFault, judge, verifierLogs } from './verifier-result.js';

const openFolder = (path: string): Entry => ({ path, type: 'folder', mode: 0o777, content: Buffer.of() });

const keyOfCall = (path: StepCall['path'], at: number): string => `${turnId(path, path.length)} ${at}`;

/** Does the phases of a task in sandboxes of this host. Every call may be repeated. */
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

  async open({
    sandboxId,
    placement,
    taskId,
    phase,
  }: TaskCall): Promise<{ task: Task; environment: Environment; shell: Shell }> {
    const task = await this.rl.tasks.get(taskId);
    const sandbox = this.sandboxes.find(sandboxId);
    if (sandbox?.placement.epoch !== placement.epoch) {
      throw new CoppiceError('VmLost', `The VM of sandbox ${sandboxId} is gone`);
    }
    await sandbox.guest.ready;
    const environment = (phase === 'verifier' && task.verifier.environment) || task.environment;
    const workdir = environment.workdir ?? sandbox.defaults.workdir;
    return { task, environment, shell: new Shell(sandbox, workdir, this.#unseal(environment.env)) };
  }

  async #put(shell: Shell, folder: string, files: string | undefined): Promise<void> {
    if (files !== undefined) await putEntries(shell, folder, await this.rl.bundles.read(files));
  }

  async setUp(call: TaskCall): Promise<true> {
    const { task, environment, shell } = await this.open(call);
    try {
      const { user } = call.phase === 'agent' ? task.agent : task.verifier;
      await shell.files.findUser(user ?? shell.sandbox.defaults.user);
      await putEntries(shell, '/', ['/logs/agent', '/logs/artifacts', verifierLogs].map(openFolder));
      const workdir = posix.resolve('/', shell.workdir);
      await shell.files.makeDirectory(workdir, root).catch(unlessGuestError('EEXIST'));
      const done = `${keeperFolder}/set-up-${call.sandboxId}`;
      // Files are put once, since the set-up may have changed them.
      if (environment.files !== undefined && !(await shell.files.stat(done).catch(unlessGuestError()))) {
        const { home } = await shell.files.findUser(shell.sandbox.defaults.user);
        await this.#put(shell, shell.workdir || home, environment.files);
        await shell.files.write(done, root, []);
      }
      await startEntrypoint(shell.sandbox, this.keys, this.#unseal(environment.env));
    } catch (error) {
      throw isGuestsFault(error) ? new CoppiceError('SetupFailed', `The set-up failed: ${messageOf(error)}`) : error;
    }
    const ofImage = imageHealthcheckOf(unsealRunSettings(this.keys, shell.sandbox.defaults.container));
    if (ofImage) await awaitHealth(shell, ofImage, `${call.sandboxId} image health`);
    if (environment.setup !== undefined) {
      const job = {
        key: `${call.sandboxId} setup`,
        command: environment.setup,
        timeoutMs: 1000 * environment.setupTimeoutSeconds,
      };
      const seen = await shell.run(job);
      if (seen.exitCode !== 0) throw new CoppiceError('SetupFailed', `The set-up failed: ${observationText(seen)}`);
      await shell.forget(job);
    }
    if (environment.healthcheck) await awaitHealth(shell, environment.healthcheck, `${call.sandboxId} health`);
    return true;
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
    for (const [at, { command, fault = '' }] of action.calls.entries()) {
      const timeoutMs = Math.min(call.timeoutMs, call.budgetMs - spentMs);
      if (command === undefined || timeoutMs <= 0) {
        observations.push({ ...nothingRun, output: fault, exitCode: 2, timedOut: command !== undefined });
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
    const turn = await this.rl.steps.append(path, action, observations);
    await Promise.all(jobs.map((job) => shell.forget(job)));
    if ('actionId' in source) await this.rl.scratch.delete(source.actionId).catch(ignore);
    return turn;
  }

  async step(call: StepCall): Promise<StepDone> {
    const { path, checkpointFor } = call;
    const turn = (await this.rl.steps.find(path, path.length)) ?? (await this.#take(call));
    const durationMs = turn.observations.reduce((sum, seen) => sum + seen.durationMs, 0);
    return {
      result: withinPayload(resultOf(turn, path.length)),
      hasCalls: turn.calls.length > 0,
      durationMs,
      storedBytes: sizeOfTurn(turn),
      snapshot: checkpointFor === undefined ? undefined : await this.checkpoints.afterStep(call, checkpointFor),
    };
  }

  /** In the fork of the agent's sandbox. Gives the artifacts' name in the store if the verifier is a separate one. */
  async collect(call: TaskCall): Promise<{ artifactsId?: string; fault?: string }> {
    const { task, shell } = await this.open(call);
    for (const [at, { command, user, timeoutSeconds }] of task.verifier.collect.entries()) {
      await shell.run({ key: `${call.sandboxId} collect ${at}`, command, user, timeoutMs: 1000 * timeoutSeconds });
    }
    if (!task.verifier.environment) return {};
    return blamingGuest(async () => {
      const bundle = await takeArtifacts(shell.files, [
        { path: '/logs/artifacts', exclude: [] },
        ...task.verifier.artifacts,
      ]);
      return { artifactsId: await this.rl.scratch.put(bundle.encode()) };
    });
  }

  /** Whatever was at the paths of the tests and the rewards is removed first, a link in their place included. */
  async placeTests(call: TaskCall, artifactsId?: string): Promise<{ fault?: string }> {
    const { task, shell } = await this.open(call);
    const remove = (path: string) => shell.files.remove(path).catch(unlessGuestError('ENOENT', 'ENOTDIR'));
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
    const { command, user, env, timeoutSeconds } = task.verifier;
    const job = {
      key: `${call.sandboxId} verify`,
      command,
      user,
      variables: this.#unseal(env),
      timeoutMs: 1000 * timeoutSeconds,
      outputBytes: rlLimits.verifierOutputBytes.stored,
      outputPath: `${verifierLogs}/test-stdout.txt`,
    };
    const seen = await shell.run(job);
    const result = await judge(shell, seen, task.verifier);
    return { ...result, ...(await this.rl.verifierOutputs.put(episodeId, seen.output)) };
  }
}
