import { z } from 'zod';
import { sha256 } from '../../domain/keys.js';
import type { Grade } from '../../domain/rl/episode.js';
import { excerpt } from '../../domain/rl/excerpts.js';
import { rlLimits } from '../../domain/rl/limits.js';
import type { ObjectStore } from '../stores/object-store.js';
import { Records } from '../stores/records.js';

export const verifierOutputsPrefix = 'rl/verifier-outputs/';

/** What verifiers have printed, where that is too long for the histories that a grade goes through. */
export class VerifierOutputs {
  readonly #records: Records<string>;

  constructor(store: ObjectStore) {
    this.#records = new Records(store, verifierOutputsPrefix, z.string());
  }

  /** Gives the grade's part. An earlier release's workflow names no episode, and gets only the excerpt. */
  async put(episodeId: string | undefined, whole: string): Promise<Pick<Grade, 'output' | 'outputId'>> {
    const output = excerpt(whole, rlLimits.verifierOutputBytes.inGrade);
    if (output === whole || episodeId === undefined) return { output };
    const outputId = `${episodeId}/${sha256(whole).slice(0, 20)}`;
    await this.#records.put(outputId, whole);
    return { output, outputId };
  }

  /** The excerpt stays if the rest has been lost. */
  async expand<Given extends Grade>(grade: Given): Promise<Given> {
    const whole = grade.outputId && (await this.#records.getIfReadable(grade.outputId));
    return whole ? { ...grade, output: whole } : grade;
  }
}
