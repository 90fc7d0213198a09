import { Semaphore } from 'async-mutex';
import { ignore, maxTimerMs } from '../../domain/async.js';
import { ApiError, type Connection } from '../connection.js';
import { follow } from '../templates/build.js';
import { type Recipe, startRecipe, templateNameOf } from './recipe.js';

export interface TaskBuildOptions {
  /** Only uploads the recipes, and the first rollout that needs one builds it. */
  readonly deferBuilds?: boolean;
  /** By default, 4. */
  readonly buildConcurrency?: number;
  /** Hears the builds' logs. */
  readonly onLine?: (line: string) => void;
}

/** Builds or defers each distinct recipe once: its template is named after its content. */
export class Environments {
  readonly #templates = new Map<string, Promise<string>>();
  readonly #buildSlots: Semaphore;

  constructor(
    private readonly api: Connection,
    private readonly options: TaskBuildOptions,
  ) {
    this.#buildSlots = new Semaphore(options.buildConcurrency ?? 4);
  }

  templateFor(recipe: Recipe): Promise<string> {
    const name = templateNameOf(recipe);
    const ready = this.#templates.get(name) ?? this.#ensure(name, recipe).then(() => name);
    this.#templates.set(name, ready);
    return ready;
  }

  async #find<Value>(path: string): Promise<Value | undefined> {
    try {
      return await this.api.patiently(() => this.api.call<Value>('GET', path));
    } catch (error) {
      if (error instanceof ApiError && error.status === 404) return undefined;
      throw error;
    }
  }

  async #isBuilt(name: string): Promise<boolean> {
    return (await this.#find(`/templates/aliases/${name}:default`)) !== undefined;
  }

  async #ensure(name: string, recipe: Recipe): Promise<void> {
    const { api } = this;
    if (await this.#isBuilt(name)) return;
    // Also if somebody is building it now, since that build may fail.
    if (this.options.deferBuilds) await api.patiently(() => startRecipe(api, name, recipe, { deferred: true }));
    else await this.#buildSlots.runExclusive(() => this.#build(name, recipe));
  }

  async #build(name: string, recipe: Recipe): Promise<void> {
    const { api } = this;
    // The tag of a build that is still running is listed too. How that one fares is not this task's affair.
    const [other] = (await this.#find<{ buildID: string }[]>(`/templates/${name}/tags`)) ?? [];
    if (other) await follow(api, `/templates/${name}/builds/${other.buildID}`).catch(ignore);
    if (other && (await this.#isBuilt(name))) return;

    const path = await startRecipe(api, name, recipe);
    const time = { isUp: false };
    const cancel = (): void => {
      time.isUp = true;
      api.patiently(() => api.call('POST', `/coppice/v1${path}/cancel`, {})).catch(ignore);
    };
    const timer = setTimeout(cancel, Math.min(maxTimerMs, 1000 * recipe.timeoutSeconds));
    try {
      await follow(api, path, this.options.onLine);
    } catch (cause) {
      if (!time.isUp) throw cause;
      throw new Error(`The build took more than ${recipe.timeoutSeconds} s (build_timeout_sec)`, { cause });
    } finally {
      clearTimeout(timer);
    }
  }
}
