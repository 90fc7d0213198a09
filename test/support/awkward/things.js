import { RawBuild } from '../builds.js';
import { file, tarOf } from '../images.js';
import { until } from '../wait.js';

export const archive = tarOf([file('a.txt', 'a')]);
export const lightTask = { id: 't', instruction: 'x', verify: 'true' };
export const idleWebhook = {
  url: 'http://127.0.0.1:9/',
  enabled: false,
  events: ['sandbox.lifecycle.created'],
  signatureSecret: 'x',
};

let names = 0;
export const newName = () => `name-${++names}`;

/** What requests refer to. Each is made when it is first needed, and again once a request has used it up. */
export class Things {
  #kept = new Map();

  constructor(local) {
    this.local = local;
  }

  async #keep(name, make, isUsable) {
    if (!this.#kept.has(name) || !(await isUsable(this.#kept.get(name)))) this.#kept.set(name, await make());
    return this.#kept.get(name);
  }

  async #read(path) {
    const { status, body } = await this.local.request('GET', path);
    return status === 200 ? body : undefined;
  }

  /** `state` is running or paused. */
  async sandbox(state = 'running') {
    const { local } = this;
    const sandbox = await this.#keep(
      'sandbox',
      () => local.call('POST', '/sandboxes', { templateID: 'base', timeout: 3600 }),
      async ({ sandboxID }) => {
        const found = await this.#read(`/sandboxes/${sandboxID}`);
        const isLasting = found?.state === 'paused' || Date.parse(found?.endAt) > Date.now() + 600_000;
        if (found && !isLasting) await local.request('DELETE', `/sandboxes/${sandboxID}`);
        return isLasting;
      },
    );
    const path = `/sandboxes/${sandbox.sandboxID}`;
    if ((await this.#read(path)).state !== state) {
      await local.call('POST', `${path}/${state === 'paused' ? 'pause' : 'connect'}`, { timeout: 3600 });
    }
    return sandbox;
  }

  /** The pid of one that reads its input, which is a `terminal` or a `pipe`. */
  async process(input) {
    const sandbox = await this.local.connect((await this.sandbox()).sandboxID);
    const start = async () => {
      const handle = await (input === 'terminal'
        ? sandbox.pty.create({ cols: 80, rows: 24, timeoutMs: 0, onData() {} })
        : sandbox.commands.run('exec cat >/dev/null', { background: true, stdin: true, timeoutMs: 0 }));
      await handle.disconnect();
      return handle.pid;
    };
    const isRunning = async (kept) => (await sandbox.commands.list()).some(({ pid }) => pid === kept);
    return this.#keep(`${sandbox.sandboxId} ${input}`, start, isRunning);
  }

  /** `headers` name the sandbox. */
  watcher(headers, path) {
    const service = '/filesystem.Filesystem';
    return this.#keep(
      'watcher',
      async () => (await this.local.call('POST', `${service}/CreateWatcher`, { path }, headers)).watcherId,
      async (watcherId) =>
        (await this.local.request('POST', `${service}/GetWatcherEvents`, { watcherId }, headers)).status === 200,
    );
  }

  /** Of the sandbox. It is a template too, and far quicker to make than a build. */
  async snapshot() {
    const { sandboxID } = await this.sandbox();
    const name = `of-${sandboxID}`;
    if (!(await this.#read(`/templates/aliases/${name}:default`))) {
      await this.local.call('POST', `/sandboxes/${sandboxID}/snapshots`, { name });
    }
    return name;
  }

  /** One that has been asked for, and not started. */
  build() {
    return this.#keep(
      'build',
      async () => {
        const build = await RawBuild.request(this.local, 'built');
        await build.upload('files', archive);
        return build;
      },
      async ({ path }) => (await this.#read(`${path}/status`))?.status === 'waiting',
    );
  }

  /** One that is at `<path>/<id>`, where its id is the field `idField`. */
  #made(path, body, idField) {
    const make = () => this.local.call('POST', path, { name: newName(), ...body });
    return this.#keep(path, make, (kept) => this.#read(`${path}/${kept[idField]}`));
  }

  secret() {
    return this.#made('/secrets', { value: 'x' }, 'secretID');
  }

  webhook() {
    return this.#made('/events/webhooks', idleWebhook, 'id');
  }

  team() {
    return this.#made('/coppice/v1/teams', {}, 'name');
  }

  /** It has the file /file. */
  async volume() {
    const volume = await this.#made('/volumes', {}, 'volumeID');
    const headers = { authorization: `Bearer ${volume.token}` };
    await this.local.call('PUT', `/volumecontent/${volume.volumeID}/file?path=/file&force=true`, 'x', headers);
    return volume;
  }

  async taskFiles() {
    const headers = { 'x-api-key': this.local.options.apiKey };
    const response = await fetch(`${this.local.url}/coppice/v1/task-files`, { method: 'POST', headers, body: archive });
    return (await response.json()).id;
  }

  async task() {
    const task = {
      name: 't',
      instruction: 'x',
      environment: { template: 'base' },
      solution: { command: 'true' },
      verifier: { command: 'true', scoresExitCode: true },
    };
    return (await this.local.call('POST', '/coppice/v1/tasks', task)).taskId;
  }

  /** Gives its id. Ending its first subtask again changes nothing. */
  episodeOfSubtasks() {
    const start = async () => {
      const subtask = { name: 's', instruction: '', verifier: { command: 'true', scoresExitCode: true } };
      const task = { name: 'parts', environment: { template: 'base' }, subtasks: [subtask, subtask] };
      const { taskId } = await this.local.call('POST', '/coppice/v1/tasks', task);
      return (await this.local.call('POST', '/coppice/v1/episodes', { task: taskId })).episodeId;
    };
    return this.#keep(
      'subtasks',
      start,
      async (id) => (await this.#read(`/coppice/v1/episodes/${id}`))?.endedAt === null,
    );
  }

  /** One that has taken a step. */
  async episode() {
    const path = await this.#keep(
      'episode',
      async () => {
        const { episodeId } = await this.local.call('POST', '/coppice/v1/episodes', { task: lightTask });
        await this.local.call('POST', `/coppice/v1/episodes/${episodeId}/steps`, { index: 0, command: 'true' });
        return `/coppice/v1/episodes/${episodeId}`;
      },
      async (kept) => (await this.#read(kept)).endedAt === null,
    );
    return this.#read(path);
  }

  finishedRollout() {
    const run = async () => {
      const plan = { tasks: [await this.task()], policy: { type: 'noop' }, episode: { keep: 'all' } };
      const { rolloutId } = await this.local.call('POST', '/coppice/v1/rollouts', plan);
      const hasEnded = async () => (await this.#read(`/coppice/v1/rollouts/${rolloutId}`)).endedAt;
      await until('the rollout ends', hasEnded);
      const { results } = await this.#read(`/coppice/v1/rollouts/${rolloutId}/results`);
      return { rolloutId, episodeId: results[0].episode };
    };
    return this.#keep('finished rollout', run, ({ rolloutId }) => this.#read(`/coppice/v1/rollouts/${rolloutId}`));
  }

  removedRollout() {
    const remove = async () => {
      const { rolloutId } = await this.finishedRollout();
      await this.local.call('POST', `/coppice/v1/rollouts/${rolloutId}/removal`);
      await until('it is gone', async () => !(await this.#read(`/coppice/v1/rollouts/${rolloutId}`)));
      return rolloutId;
    };
    return this.#keep('removed rollout', remove, () => true);
  }

  /** No worker serves its policy, so it stays open. */
  async rollout() {
    const taskQueue = `${(await this.#read('/coppice/v1/team')).name}.nobody`;
    const policy = { type: 'activity', taskQueue, timeoutSeconds: 86400, patienceSeconds: 86400 };
    return this.#keep(
      'rollout',
      async () => this.local.call('POST', '/coppice/v1/rollouts', { tasks: [await this.task()], policy }),
      async ({ rolloutId }) => /running|paused/.test((await this.#read(`/coppice/v1/rollouts/${rolloutId}`)).state),
    );
  }
}
