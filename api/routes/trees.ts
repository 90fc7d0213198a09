import { LRUCache } from 'lru-cache';
import { z } from 'zod';
import { ignore, mapLimited } from '../../domain/async.js';
import { type Durability, idSchema } from '../../domain/fleet/machine.js';
import { isKept } from '../../domain/rl/keeping.js';
import { metadataKeys } from '../../domain/rl/messages.js';
import type { SandboxRecord } from '../../domain/sandbox/sandbox.js';
import { hasEnded } from '../../domain/sandbox/states.js';
import { type Level, nodeViewSchema, type TreeNode, treeViewSchema } from '../../domain/http/views.js';
import { withinTeam } from '../../domain/teams/names.js';
import { type Api, idParams } from '../declarations.js';
import { pagingSchema, sendPage } from '../paging.js';
import { anyRecord, checkedSandboxId } from '../sandbox-requests.js';
import type { Services } from '../services.js';
import { nodeView } from '../views.js';

const openRewardMs = 3000;

const checkpointOf = ({ status }: SandboxRecord) => (hasEnded(status.state) ? undefined : status.checkpoint);

function checkpointTimeOf(record: SandboxRecord): string | null {
  const checkpoint = checkpointOf(record);
  return checkpoint ? new Date(checkpoint.takenAt).toISOString() : null;
}

function newestOfEach(records: readonly SandboxRecord[]): SandboxRecord[] {
  const newest = new Map<string, SandboxRecord>();
  for (const record of records) {
    const known = newest.get(record.spec.sandboxId);
    if (!known || known.status.revision < record.status.revision) newest.set(record.spec.sandboxId, record);
  }
  return [...newest.values()].sort(
    (a, b) => a.spec.createdAt - b.spec.createdAt || (a.spec.sandboxId < b.spec.sandboxId ? -1 : 1),
  );
}

/** Parents before their children, as a flat list: a chain can be deeper than JSON parsers allow. */
function inTreeOrder(nodes: readonly TreeNode[]): TreeNode[] {
  const byId = new Map(nodes.map((node) => [node.sandboxId, node]));
  for (const node of nodes) byId.get(node.parentId ?? '')?.childIds.push(node.sandboxId);
  const ordered = nodes.filter((node) => !byId.has(node.parentId ?? ''));
  for (const node of ordered) ordered.push(...node.childIds.flatMap((id) => byId.get(id) ?? []));
  return ordered;
}

export function treeRoutes(app: Api, services: Services): void {
  const { workflows, catalog, recent, sandboxLists, hosts, episodes } = services;
  const rewards = new LRUCache<string, { reward: number | null }>({ max: 50_000, ttl: openRewardMs });

  async function rewardOf({ spec: { metadata, team } }: SandboxRecord): Promise<number | null> {
    const episodeId = idSchema.safeParse(metadata[metadataKeys.episode]).data;
    if (episodeId === undefined || metadata[metadataKeys.role] !== 'agent') return null;
    const key = withinTeam(team, episodeId);
    const known = rewards.get(key);
    if (known) return known.reward;
    const view = (await episodes.read(episodeId).catch(ignore))?.view;
    // Anyone can put an episode's id in a sandbox's metadata.
    const reward = view?.team === team ? (view?.grade?.reward ?? null) : null;
    rewards.set(key, { reward }, { ttl: view?.endedAt && !isKept(view) ? 0 : openRewardMs });
    return reward;
  }

  /** One question to each host, however large the tree. */
  async function levelsOf(records: readonly SandboxRecord[]): Promise<(record: SandboxRecord) => Level | null> {
    const hostIds = [...new Set(records.flatMap((record) => checkpointOf(record)?.hostId ?? []))];
    const ask = (hostId: string) =>
      hosts.query<Record<string, Durability | undefined>>(hostId, '/unsaved').catch(ignore);
    const unsaved = new Map(await mapLimited(hostIds, 32, async (hostId) => [hostId, await ask(hostId)] as const));
    return (record) => {
      const checkpoint = checkpointOf(record);
      if (!checkpoint) return null;
      const onHost = unsaved.get(checkpoint.hostId);
      if (!onHost) return 'unknown';
      return onHost[checkpoint.snapshotId] ?? 'durable';
    };
  }

  app.get('/coppice/v1/sandboxes', {
    schema: {
      summary: 'The live sandboxes, in pages',
      querystring: pagingSchema,
      response: { 200: z.array(nodeViewSchema) },
    },
    async handler({ query, team }, reply) {
      return (
        await sendPage(reply, query, (request) => sandboxLists.page({ team }, { ...request, by: 'creation' }))
      ).map(nodeView);
    },
  });

  app.get('/coppice/v1/sandboxes/:id/tree', {
    schema: {
      summary: 'The whole fork tree',
      params: idParams,
      querystring: z.object({ details: z.stringbool().default(false) }),
      response: { 200: treeViewSchema },
    },
    async handler({ params, query }) {
      const { rootId } = (await anyRecord(services, checkedSandboxId(params.id))).spec;
      // In this order: a workflow stays open until its end is in the lineage.
      const visible = await workflows.search(`CoppiceRoot = '${rootId}'`);
      const known = recent.seenWithin().filter(({ spec }) => spec.rootId === rootId);
      const records = newestOfEach([...visible, ...known, ...(await catalog.lineage.ofRoot(rootId))]);
      const levelOf = query.details ? await levelsOf(records) : undefined;
      const nodes = await mapLimited(records, 16, async (record) => ({
        ...nodeView(record),
        childIds: [],
        ...(levelOf && {
          level: levelOf(record),
          checkpointAt: checkpointTimeOf(record),
          reward: await rewardOf(record),
        }),
      }));
      return { rootId, nodes: inTreeOrder(nodes) };
    },
  });
}
