/** The proof that the content routes take in place of an API key. It is good for one volume. */
import { CoppiceError } from '../../domain/errors.js';
import type { Keys } from '../../domain/keys.js';
import { type Team, teamName, teamOfName } from '../../domain/teams/names.js';
import { volumeLimits } from '../../domain/volumes/volume.js';
import { volumeNotFound } from '../../storage/volumes/contents.js';
import type { Services } from '../services.js';

export function volumeToken(keys: Keys, team: Team, volumeId: string): string {
  const parts = [teamName(team), volumeId, String(Date.now() + volumeLimits.tokenMs)];
  return [...parts, keys.sign('volume', parts)].join('.');
}

export async function requireVolumeToken(
  { keys, catalog }: Services,
  authorization: string | undefined,
  volumeId: string,
): Promise<void> {
  const [name = '', ownId = '', expires = '', signature = ''] =
    /^Bearer (.*)/i.exec(authorization ?? '')?.[1]?.split('.') ?? [];
  if (!keys.hasSigned('volume', [name, ownId, expires], signature) || Number(expires) < Date.now()) {
    throw new CoppiceError(
      'Unauthorized',
      "The volume's token is missing, not valid or expired; connect to the volume again",
    );
  }
  await catalog.teams.requireUnrevoked(teamOfName(name));
  if (ownId !== volumeId) throw volumeNotFound(volumeId);
}
