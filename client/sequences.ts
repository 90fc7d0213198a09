import type { Inherited, Sequence, SequencesPage } from '../domain/rl/sequences.js';
import type { Connection } from './connection.js';

export interface SequenceOptions {
  /** With `mask`, the turns that a branch has from its parent get no loss, so that they are trained on once. */
  readonly inherited?: Inherited;
}

/** Fails if a step lacks token ids or logprobs. */
export async function episodeSequences(
  api: Connection,
  episodeId: string,
  { inherited = 'keep' }: SequenceOptions = {},
): Promise<Sequence[]> {
  const path = `/coppice/v1/episodes/${encodeURIComponent(episodeId)}/sequences?inherited=${inherited}`;
  return (await api.patiently(() => api.call<{ sequences: Sequence[] }>('GET', path))).sequences;
}

/**
 * The sequences of each group as it finishes, until the rollout is over. `skip` is how many groups have been seen before.
 * An episode that has none is warned of at once, and may leave its group empty. It then fails after all the others.
 */
export async function* rolloutSequences(
  api: Connection,
  rolloutId: string,
  { inherited = 'keep', skip = 0 }: SequenceOptions & { readonly skip?: number } = {},
): AsyncGenerator<Sequence[], void> {
  const path = `/coppice/v1/rollouts/${encodeURIComponent(rolloutId)}/sequences?inherited=${inherited}&wait=30`;
  const errors: string[] = [];
  let cursor = skip;
  for (;;) {
    const page = await api.patiently(() => api.call<SequencesPage>('GET', `${path}&cursor=${cursor}`));
    const [first] = page.errors ?? [];
    if (first !== undefined) process.emitWarning(first, 'CoppiceWarning');
    errors.push(...(page.errors ?? []));
    const groups = [...new Set(page.sequences.map((sequence) => sequence.group))];
    for (let at = 0; at < page.cursor - cursor; at++) {
      yield page.sequences.filter((sequence) => sequence.group === groups[at]);
    }
    if (page.done) break;
    cursor = page.cursor;
  }
  if (errors.length > 0) {
    throw new Error(`${errors.length} episode(s) or group(s) have no sequences: ${errors.slice(0, 3).join('; ')}`);
  }
}
