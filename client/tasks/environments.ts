import { Semaphore } from 'async-mutex';
import { within } from '../../domain/async.js';
import { ApiError, type Connection } from '../connection.js';
import { follow } from '../templates/build.js';
import { type Recipe, startRecipe, templateNameOf } from './recipe.js';

const buildsAtOnce = 4;

/** Builds each distinct recipe once: its template is named after its content. */
export class Environments {
  readonly #templates = new Map<string, Promise<string>>();
  readonly #turns = new Semaphore(buildsAtOnce);

  constructor(
    private readonly api: Connection,
    private readonly onLine?: (line: string) => void,
  ) {}

  templateFor(recipe: Recipe): Promise<string> {
    const name = templateNameOf(recipe);
    const building =
      this.#templates.get(name) ??
      this.#turns.runExclusive(() =>
        within(1000 * recipe.timeoutSeconds, 'The build (build_timeout_sec)', this.#ensure(name, recipe)),
      );
    this.#templates.set(name, building);
    return building;
  }

  async #ensure(name: string, recipe: Recipe): Promise<string> {
    const { api, onLine } = this;
    const tags = await api
      .patiently(() => api.call<{ buildID: string }[]>('GET', `/templates/${name}/tags`))
      .catch((error: unknown) => {
        if (error instanceof ApiError && error.status === 404) return [];
        throw error;
      });
    // The tag of a build that is still running is listed too.
    const buildPath = tags[0] && `/templates/${name}/builds/${tags[0].buildID}`;
    if (buildPath) await follow(api, buildPath);
    else await follow(api, await startRecipe(api, name, recipe), onLine);
    return name;
  }
}
