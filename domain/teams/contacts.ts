/** Whom a team may have the cluster contact. */
import { CoppiceError } from '../errors.js';
import type { Policy, PolicyRequest } from '../rl/policy.js';
import type { Tree } from '../rl/tree.js';
import { parseImageName } from '../templates/image-name.js';
import { defaultTeamName } from './names.js';
import type { TeamRecord } from './team.js';

const refusal = ({ name }: TeamRecord, what: string, allowed: readonly string[]): CoppiceError =>
  new CoppiceError('Forbidden', `Team ${name} may not use ${what}; it may use ${allowed.join(', ') || 'none'}`);

const registryOf = (image: string): string => parseImageName(image).registry.toLowerCase();

/** By the image's own name, wherever the image map then leads. */
export function requireRegistry(team: TeamRecord, image: string): void {
  if (team.registries?.some((entry) => registryOf(`${entry}/image`) === registryOf(image)) ?? true) return;
  throw refusal(team, `the registry ${registryOf(image)}`, team.registries ?? []);
}

const asFolder = (url: string): string => new URL(url).href.replace(/\/*$/, '/');

function requireEndpoint(team: TeamRecord, url: string): void {
  // A server may take an escaped slash or dot for a way out of the path.
  const isPlain = !/%(2e|2f|5c)/i.test(url);
  if (team.modelEndpoints?.some((entry) => isPlain && asFolder(url).startsWith(asFolder(entry))) ?? true) return;
  throw refusal(team, `the model endpoint ${url}`, team.modelEndpoints ?? []);
}

/** Or a team could send work to another's workers, or to Coppice's own. */
function requireOwnQueue({ name }: TeamRecord, taskQueue: string): void {
  if (name === defaultTeamName || taskQueue.startsWith(`${name}.`)) return;
  throw new CoppiceError('Forbidden', `The name of a task queue of team ${name} must start with '${name}.'`);
}

export function requireContacts(team: TeamRecord, { policy, tree }: { policy?: Policy | PolicyRequest; tree?: Tree }) {
  if (policy && 'baseUrl' in policy) requireEndpoint(team, policy.baseUrl);
  if (policy?.type === 'activity') requireOwnQueue(team, policy.taskQueue);
  if (typeof tree?.branchAt === 'object') requireOwnQueue(team, tree.branchAt.taskQueue);
}
