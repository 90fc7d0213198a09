/** Brings a guest to where an agent or a separate verifier finds it. Every call may be repeated. */
import { posix } from 'node:path';
import { CoppiceError, messageOf } from '../../domain/errors.js';
import type { Keys } from '../../domain/keys.js';
import { observationText } from '../../domain/rl/actions.js';
import { rlLimits } from '../../domain/rl/limits.js';
import type { TaskCall } from '../../domain/rl/messages.js';
import { defaultBuildSeconds, type Environment, type Task } from '../../domain/rl/task.js';
import type { Bundles } from '../../storage/rl/bundles.js';
import { root } from '../guest/conventions.js';
import { systemdIsUp } from '../guest/init.js';
import { ensureBash, unsealRunSettings } from '../templates/container.js';
import { startEntrypoint } from './entrypoint.js';
import { awaitHealth, imageHealthcheckOf, patientCheckOf } from './healthchecks.js';
import { stopRelay } from './inside-agent.js';
import { keeperFolder } from './keeper.js';
import { type TaskRunner, verifierJobOf } from './runner.js';
import type { Shell } from './shell.js';
import { startStack } from './stack.js';
import { clearFolder, openFolder, putEntries, unlessGuestError } from './transfers.js';
import { isGuestsFault, verifierLogs } from './verifier-result.js';

type Preparation = Pick<Environment, 'files' | 'setup' | 'setupTimeoutSeconds' | 'healthcheck'>;

const logFolders = ['/logs/agent', '/logs/artifacts', verifierLogs].map(openFolder);

async function blamingTask<Value>(work: () => Promise<Value>): Promise<Value> {
  try {
    return await work();
  } catch (error) {
    throw isGuestsFault(error) ? new CoppiceError('SetupFailed', `The set-up failed: ${messageOf(error)}`) : error;
  }
}

/** For what a later part of the set-up may change. */
async function once({ files }: Shell, name: string, work: () => Promise<void>): Promise<void> {
  const done = `${keeperFolder}/${name}`;
  if (await files.stat(done).catch(unlessGuestError())) return;
  await work();
  await files.write(done, root, []);
}

async function runAndCheck(
  shell: Shell,
  key: string,
  { setup, setupTimeoutSeconds, healthcheck }: Preparation,
  user?: string,
) {
  if (setup !== undefined) {
    const job = { key: `${key} setup`, command: setup, user, timeoutMs: 1000 * setupTimeoutSeconds };
    const seen = await shell.run(job);
    if (seen.exitCode !== 0) throw new CoppiceError('SetupFailed', `The set-up failed: ${observationText(seen)}`);
    await shell.forget(job);
  }
  if (healthcheck) await awaitHealth(shell, healthcheck, `${key} health`, user);
}

/** The next agent starts afresh, and sees nothing of the last one's tests. What either has left running stays. */
async function clearAfter(shell: Shell, { verifier }: Pick<Task, 'verifier'>): Promise<void> {
  await stopRelay(shell);
  await shell.endLastingBash();
  await clearFolder(shell, '/logs/agent');
  if (!verifier.environment) {
    await shell.forget(verifierJobOf(shell, verifier));
    for (const folder of ['/tests', verifierLogs]) await clearFolder(shell, folder);
  }
  await putEntries(shell, '/', logFolders);
}

export class SetUps {
  constructor(
    private readonly runner: TaskRunner,
    private readonly bundles: Bundles,
    private readonly keys: Keys,
  ) {}

  async #putInWorkdir(shell: Shell, files: string | undefined): Promise<void> {
    if (files === undefined) return;
    const { home } = await shell.files.findUser(shell.sandbox.defaults.user);
    await putEntries(shell, shell.workdir || home, await this.bundles.read(files));
  }

  async setUp(call: TaskCall): Promise<true> {
    const { task, environment, shell } = await this.runner.open(call);
    const { sandbox, files } = shell;
    const init = await blamingTask(async () => {
      if (sandbox.defaults.isStack) {
        await startStack(sandbox.guest, 1000 * (environment.buildTimeoutSeconds ?? defaultBuildSeconds));
        await sandbox.equip();
        await ensureBash(files, (path, content) => shell.keeper.putExecutable(path, content));
      }
      const { user } = call.phase === 'agent' ? task.agent : task.verifier;
      await files.findUser(user ?? sandbox.defaults.user);
      await putEntries(shell, '/', logFolders);
      await files.makeDirectory(posix.resolve('/', shell.workdir), root).catch(unlessGuestError('EEXIST'));
      if (environment.files !== undefined) {
        await once(shell, `set-up-${call.sandboxId}`, () => this.#putInWorkdir(shell, environment.files));
      }
      return startEntrypoint(sandbox, this.keys, shell.variables);
    });
    if (init) {
      await awaitHealth(shell, patientCheckOf(systemdIsUp, rlLimits.imageHealthSeconds), `${call.sandboxId} init`, '0');
    }
    const ofImage = imageHealthcheckOf(unsealRunSettings(this.keys, sandbox.defaults.container));
    if (ofImage) await awaitHealth(shell, ofImage, `${call.sandboxId} image health`);
    await runAndCheck(shell, call.sandboxId, environment).finally(() => this.runner.requireSoundVolumes(sandbox));
    return true;
  }

  /** The call's subtask. After the first, this is the sandbox in which any shared verifier has graded the one before. */
  async beginSubtask(call: TaskCall): Promise<true> {
    const { task, shell } = await this.runner.open(call);
    const { subtask: index = 0, sandboxId } = call;
    const before = task.subtasks?.[index - 1];
    const subtask = task.subtasks?.[index];
    if (!subtask) throw new CoppiceError('BadRequest', `Task ${task.name} has no subtask ${index}`);
    await blamingTask(() =>
      once(shell, `subtask-${index}`, async () => {
        if (before) await clearAfter(shell, before);
        await this.#putInWorkdir(shell, subtask.files);
      }),
    );
    await runAndCheck(shell, `${sandboxId} subtask ${index}`, subtask, subtask.agent.user).finally(() =>
      this.runner.requireSoundVolumes(shell.sandbox),
    );
    return true;
  }
}
