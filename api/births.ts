/**
 * A fork is answered once its source's history has the order to start its children's workflows. For a moment Temporal
 * then does not know a child that callers do. Its id says which host to ask, so that no replica takes it for missing.
 */
import { randomId, sha256 } from '../domain/keys.js';
import type { Fleet } from '../storage/catalog/fleet.js';
import { stateOfHost } from '../domain/fleet/states.js';
import type { HostClient } from './host-client.js';

const tagOf = (hostId: string): string => sha256(hostId).slice(0, 4);
/** `randomId`, the host's tag, and the index that `childIdsOf` adds. */
const taggedChildId = /^[\da-f]{18}([\da-f]{4})\d\d$/;

/** The id of a fork whose source is on that host. */
export const forkIdOn = (hostId: string): string => randomId() + tagOf(hostId);

export const isTaggedChild = (sandboxId: string): boolean => taggedChildId.test(sandboxId);

/** The source of a fork's child, as the child's first host knows it. */
export async function findParent(fleet: Fleet, hosts: HostClient, sandboxId: string): Promise<string | undefined> {
  const tag = taggedChildId.exec(sandboxId)?.[1];
  const tagged = (await fleet.recent()).filter(
    (host) => host.takesHints && tagOf(host.hostId) === tag && stateOfHost(host, Date.now()) !== 'lost',
  );
  const answers = await Promise.all(tagged.map(({ hostId }) => hosts.query<string>(hostId, `/parent/${sandboxId}`)));
  return answers.find((parentId) => parentId !== undefined);
}
