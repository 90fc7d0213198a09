/** What a page, a get and a create cost with 100 of everything, and with 100,000 templates and 10,000 sandboxes. */
import assert from 'node:assert/strict';
import { randomUUID } from 'node:crypto';
import { once } from 'node:events';
import { connect, createServer } from 'node:net';
import type { AddressInfo } from 'node:net';
import { setTimeout as sleep } from 'node:timers/promises';
import { ignore, mapLimited } from '../dist/domain/async.js';
import { firstRolloutView } from '../dist/domain/rl/rollout-view.js';
import { rolloutPlanSchema } from '../dist/domain/rl/rollout.js';
import { templateIdOfName } from '../dist/storage/catalog/templates.js';
import { sumOf } from '../test/support/simulated-fleet.js';
import { median, type Row, timed } from './rows.js';
import { scaled, type Simulation, withSimulation } from './simulation.js';

const few = 100;
const repeats = 10;
/** What a replica asks of Temporal for these calls. The hosts here ask none of it. */
const apiCalls = /ListWorkflowExecutions|CountWorkflowExecutions|ExecuteMultiOperation/;
const collectsOnSignal = "--expose-gc --import=data:text/javascript,process.on('SIGUSR2',()=>gc())";

const range = (from: number, to: number): number[] => Array.from({ length: to - from }, (_, at) => from + at);

/** Each of the first hundred, and every tenth of the rest, comes with a named snapshot and a rollout. */
async function seedStore({ catalog: { templates, rl } }: Simulation, from: number, to: number): Promise<void> {
  const { build } = await templates.resolve('base', undefined);
  const plan = rolloutPlanSchema.parse({ tasks: ['0'.repeat(20)], policy: { type: 'noop' } });
  const put = (name: string, sandboxId?: string) => {
    const templateId = templateIdOfName(name);
    const buildId = randomUUID();
    const createdAt = Date.now();
    const builds = [{ ...build, buildId, sandboxId, snapshot: { ...build.snapshot, takenAt: createdAt } }];
    return templates.records.put(templateId, {
      templateId,
      name,
      createdAt,
      tags: [{ tag: 'default', buildId }],
      builds,
      openBuildIds: [],
    });
  };
  await mapLimited(range(from, to), 16, async (number) => {
    await put(`template-${number}`);
    if (number >= few && number % 10 !== 0) return;
    await put(`snapshot-${number}`, 'source');
    await rl.rollouts.put(`rollout${number}`, { ...firstRolloutView(`rollout${number}`, plan), state: 'completed' });
  });
}

async function create({ replica }: Simulation, number: number): Promise<string> {
  const body = { templateID: 'template-7', timeout: 86_400, metadata: { run: 'all', number: String(number) } };
  return ((await replica.call('POST', '/v2/sandboxes', body)) as { sandboxID: string }).sandboxID;
}

/** Restarts the replica behind a relay, and returns a way to ask how many bytes Temporal has sent it. */
async function watchReplica(fleet: Simulation): Promise<() => number> {
  let bytes = 0;
  const relay = createServer((socket) => {
    const temporal = connect(fleet.port + 1, '127.0.0.1').on('error', ignore);
    temporal.on('data', (data) => {
      bytes += data.length;
    });
    socket.setNoDelay().on('error', ignore).pipe(temporal.setNoDelay()).pipe(socket);
  }).unref();
  await once(relay.listen(0, '127.0.0.1'), 'listening');
  await fleet.children.replica?.kill();
  const { COPPICE_TEMPORAL_ADDRESS = '' } = fleet.settings;
  fleet.ownSettings.replica = { ...fleet.ownSettings.replica, NODE_OPTIONS: collectsOnSignal };
  fleet.settings.COPPICE_TEMPORAL_ADDRESS = `127.0.0.1:${(relay.address() as AddressInfo).port}`;
  fleet.start('replica');
  fleet.settings.COPPICE_TEMPORAL_ADDRESS = COPPICE_TEMPORAL_ADDRESS;
  await fleet.children.replica?.awaitOutput(/"listening"/);
  return () => bytes;
}

async function heapMbOf(fleet: Simulation): Promise<number> {
  fleet.children.replica?.process.kill('SIGUSR2');
  await sleep(1000);
  return Number(sumOf(await fleet.metricsOf('replica'), 'nodejs_heap_size_used_bytes')) / 2 ** 20;
}

async function measure(fleet: Simulation, bytesSoFar: () => number, sandboxId: string) {
  const page = (path: string, length: number) => async () => {
    assert.equal(((await fleet.replica.call('GET', path)) as unknown[]).length, length);
  };
  const made: string[] = [];
  const calls: Record<string, () => Promise<unknown>> = {
    'A page of templates': page('/v2/templates', few),
    'A page of snapshots': page('/snapshots', few),
    'A page of rollouts': page('/coppice/v1/rollouts', few),
    'A page of sandboxes': page('/v2/sandboxes', few),
    "A page of Coppice's own list of sandboxes": page('/coppice/v1/sandboxes', few),
    'A page of sandboxes, by metadata that all have': page('/v2/sandboxes?metadata=run%3Dall', few),
    'A page of sandboxes, by metadata that one has': page('/v2/sandboxes?metadata=number%3D7', 1),
    'A page of sandboxes, oldest first': page('/v2/sandboxes?order=asc', few),
    'A get of a template': () => fleet.replica.call('GET', '/v2/templates/template-7'),
    'A get of a sandbox': () => fleet.replica.call('GET', `/sandboxes/${sandboxId}`),
    'A create': async () => made.push(await create(fleet, -1)),
  };
  const soFar = async () => ({
    calls: await fleet.temporalCalls(apiCalls),
    lists: await fleet.storeRequests(/operation="list",area="(?!hosts)/, ['replica']),
    requests: await fleet.storeRequests(/area="(?!hosts)/, ['replica']),
    bytes: bytesSoFar(),
  });
  const costs = new Map<string, Awaited<ReturnType<typeof soFar>> & { ms: number; firstCalls: number }>();
  for (const [name, call] of Object.entries(calls)) {
    const callsBefore = await fleet.temporalCalls(apiCalls);
    await call();
    const before = await soFar();
    const ms = median(await mapLimited(range(0, repeats), 1, () => timed(call)));
    const after = await soFar();
    const each = (count: keyof typeof before): number => Math.floor((after[count] - before[count]) / repeats);
    costs.set(name, {
      calls: each('calls'),
      lists: each('lists'),
      requests: each('requests'),
      bytes: each('bytes'),
      ms,
      firstCalls: before.calls - callsBefore,
    });
  }
  await mapLimited(made, 8, (id) => fleet.replica.call('DELETE', `/sandboxes/${id}`));
  return costs;
}

/** Reads the whole list, which must have each sandbox once. */
async function requireAllListed({ replica }: Simulation, count: number): Promise<void> {
  const ids = ((await replica.call('GET', '/sandboxes')) as { sandboxID: string }[]).map(({ sandboxID }) => sandboxID);
  assert.deepEqual([ids.length, new Set(ids).size], [count, count]);
}

export const benchLists = (): Promise<Row[]> =>
  withSimulation({ COPPICE_STORE: 'folder', COPPICE_TIME_SCALE: '8' }, async (fleet) => {
    const templates = scaled(100_000);
    const sandboxes = scaled(10_000);
    fleet.reconciles = false;
    await fleet.growTo(20);
    const bytesSoFar = await watchReplica(fleet);
    while (!(await fleet.catalog.indexes.areFilled())) await sleep(200);
    // It would only write every seeded key again.
    await fleet.temporal.workflow.getHandle('indexes').terminate();

    const heaps: number[] = [];
    const grow = async (from: number, to: number): Promise<string[]> => {
      const ids = await mapLimited(range(from, to), 16, (number) => create(fleet, number));
      await sleep(2000);
      await requireAllListed(fleet, to);
      heaps.push(await heapMbOf(fleet));
      console.error(`${to} sandboxes, and a heap of ${heaps.at(-1)?.toFixed(1) ?? ''} MiB`);
      return ids;
    };
    await seedStore(fleet, 0, few);
    const [sandboxId = ''] = await grow(0, few);
    const small = await measure(fleet, bytesSoFar, sandboxId);
    await grow(few, sandboxes / 2);
    await seedStore(fleet, few, templates);
    await grow(sandboxes / 2, sandboxes);
    const large = await measure(fleet, bytesSoFar, sandboxId);

    const rows = [...large].map(([name, cost]): Row => {
      const base = small.get(name) ?? cost;
      const counts = ['requests', 'calls', 'bytes'] as const;
      const show = ({ requests, lists, calls, firstCalls, bytes, ms }: typeof cost): string =>
        `${requests} store requests (${lists} list), ${calls} to Temporal (${firstCalls} the first time), ${bytes} bytes from it, ${ms.toFixed(0)} ms`;
      // A few bytes are only the connection's pings.
      const ratios = counts.map((count) =>
        count === 'bytes' && cost[count] < 100 ? 0 : cost[count] / Math.max(1, base[count]),
      );
      return {
        measure: `${name}: its largest ratio of requests, calls and bytes`,
        figures: `${show(cost)}; against ${show(base)}`,
        target: { value: Math.max(...ratios), atMost: 2 },
      };
    });
    const [, half = NaN, whole = NaN] = heaps;
    return [
      ...rows,
      {
        measure: `A replica's heap with ${sandboxes} sandboxes and ${templates} templates, against half of those sandboxes and ${few} templates`,
        figures: `${heaps.map((mb) => mb.toFixed(1)).join(', ')} MiB with ${few}, ${sandboxes / 2} and ${sandboxes} sandboxes`,
        target: { value: whole / half, atMost: 1.1 },
      },
    ];
  });
