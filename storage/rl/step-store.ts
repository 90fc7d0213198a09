import { isDeepStrictEqual } from 'node:util';
import { LRUCache } from 'lru-cache';
import { z } from 'zod';
import { mapLimited } from '../../domain/async.js';
import { CoppiceError } from '../../domain/errors.js';
import { jsonBytes } from '../../domain/json.js';
import { resultOf, Tokens, type Turn, withinPayload } from '../../domain/rl/actions.js';
import { observationSchema } from '../../domain/rl/episode.js';
import { rlLimits } from '../../domain/rl/limits.js';
import type { Action, Path, StepCall, StepDone } from '../../domain/rl/messages.js';
import { segmentOf } from '../../domain/rl/tree-shape.js';
import type { ObjectStore } from '../stores/object-store.js';
import { Records } from '../stores/records.js';

const cachedBytes = 64 << 20;
const hasTurnShape = z.object({
  calls: z.array(z.object({ id: z.string() })),
  observations: z.array(observationSchema),
});

export const sizeOfTurn = (turn: Turn): number => Buffer.byteLength(JSON.stringify(turn));

export function turnId(path: Path, index: number): string {
  const segment = segmentOf(path, index);
  if (!segment) throw new CoppiceError('Corrupt', `No episode took step ${index}`);
  return `${segment.episodeId}/${segment.nonce}-${index}`;
}

/** What a host answers, for the step at the end of the call's path. */
export function stepDoneOf(turn: Turn, { path, byReference }: Pick<StepCall, 'path' | 'byReference'>): StepDone {
  const whole = resultOf(turn, path.length);
  const isInStore = byReference && jsonBytes(whole) > rlLimits.inlineResultBytes;
  return {
    result: isInStore
      ? { ...whole, command: null, output: '', turnId: turnId(path, path.length) }
      : withinPayload(whole),
    hasCalls: turn.calls.length > 0,
    durationMs: turn.observations.reduce((sum, seen) => sum + seen.durationMs, 0),
    storedBytes: sizeOfTurn(turn),
  };
}

/** The steps of all episodes. Each is written once and never changes, so it can be cached and shared by branches. */
export class StepStore {
  readonly #records: Records<Turn>;
  readonly #cache = new LRUCache<string, Turn>({ maxSize: cachedBytes, sizeCalculation: sizeOfTurn });

  constructor(store: ObjectStore) {
    this.#records = new Records(
      store,
      'rl/steps/',
      z.custom<Turn>((value) => hasTurnShape.safeParse(value).success),
    );
  }

  async find(path: Path, index: number): Promise<Turn | undefined> {
    return this.#find(turnId(path, index));
  }

  async #find(id: string): Promise<Turn | undefined> {
    const turn = this.#cache.get(id) ?? (await this.#records.get(id));
    if (turn) this.#cache.set(id, turn);
    return turn;
  }

  async get(path: Path, index: number): Promise<Turn> {
    return this.getById(turnId(path, index));
  }

  async getById(id: string): Promise<Turn> {
    const turn = await this.#find(id);
    if (!turn) throw new CoppiceError('Corrupt', `Step ${id} is not in the store`);
    return turn;
  }

  all(path: Path): Promise<Turn[]> {
    return mapLimited([...Array(path.length).keys()], 16, (index) => this.get(path, index));
  }

  /** Returns what is stored, which is an earlier writer's if there was one. */
  async append(path: Path, { promptTokenIds, ...action }: Action, observations: Turn['observations']): Promise<Turn> {
    const tokens = new Tokens();
    const earlier = (promptTokenIds ?? action.tools) ? await this.all(path) : [];
    for (const turn of earlier) tokens.advance(turn);
    const lastTools = earlier.findLast((turn) => turn.tools)?.tools ?? [];
    const tools = isDeepStrictEqual(action.tools, lastTools) ? undefined : action.tools;
    const prompt = promptTokenIds && tokens.shorten(promptTokenIds);
    const turn = {
      ...action,
      tools,
      generation: path.segments.at(-1)?.generation ?? 0,
      at: Date.now(),
      prompt,
      observations,
    };
    const stored = await this.#records.update(turnId(path, path.length), (current) => current ?? turn);
    this.#cache.set(turnId(path, path.length), stored);
    return stored;
  }
}
