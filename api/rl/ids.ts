import { z } from 'zod';
import { CoppiceError } from '../../domain/errors.js';
import { idSchema } from '../../domain/fleet/machine.js';

type Kind = 'Episode' | 'Rollout';

export const notFound = (kind: Kind, id: string): CoppiceError =>
  new CoppiceError('NotFound', `${kind} ${id} was not found`);

/** Gives 404 for a malformed id, ahead of any other fault. */
function paramsOf(kind: Kind) {
  const checkedId = (id: string): string => {
    if (!idSchema.safeParse(id).success) throw notFound(kind, id);
    return id;
  };
  return z.object({ id: z.string().transform(checkedId) });
}

export const episodeParams = paramsOf('Episode');
export const rolloutParams = paramsOf('Rollout');
