import type { Command } from 'commander';
import type { DrainProgress } from '../activities/control.js';
import type { Removed } from '../activities/fleet.js';
import type { Collected, ExpiredKind } from '../domain/collection.js';
import { describePlatform } from '../domain/fleet/machine.js';
import type { HostView, UnreadableHostView } from '../domain/http/views.js';
import { examples } from './flags.js';
import { print, printTable, withProgress } from './output.js';
import { apiOf, withServerFlags } from './settings.js';

async function listHosts(_options: unknown, command: Command): Promise<void> {
  const hosts = await apiOf(command).call<HostView[]>('GET', '/coppice/v1/hosts');
  const rows = hosts.map(({ hostId, state, sandboxes, memory, cache, snapshotsNotDurable, platform }) => [
    hostId,
    state,
    sandboxes,
    `${memory.usedMb}/${memory.capacityMb}`,
    `${cache.usedMb}/${cache.limitMb}`,
    snapshotsNotDurable,
    describePlatform(platform),
  ]);
  print(command, hosts, () =>
    printTable([['HOST', 'STATE', 'SANDBOXES', 'MEMORY MiB', 'CACHE MiB', 'NOT DURABLE', 'PLATFORM'], ...rows]),
  );
  const unreadable = await apiOf(command).call<UnreadableHostView[]>('GET', '/coppice/v1/hosts/unreadable');
  for (const { hostId, message } of unreadable) {
    console.error(`${hostId} takes no sandboxes. ${message}.`);
  }
}

const drainPath = (hostId: string): string => `/coppice/v1/hosts/${encodeURIComponent(hostId)}/drain`;

async function drainHost(hostId: string, _options: unknown, command: Command): Promise<void> {
  const draining = apiOf(command).runJob<DrainProgress>(drainPath(hostId));
  const { moved, stuck } = await withProgress(`Draining ${hostId}; this goes on even if you stop waiting`, draining);
  print(command, { moved, stuck }, () =>
    console.log(`Moved ${moved} sandbox(es). ${hostId} takes no more until \`coppice hosts undrain ${hostId}\`.`),
  );
  if (stuck.length > 0) {
    throw new Error(`These remain:\n${stuck.map((s) => `  ${s.sandboxId}: ${s.cause}`).join('\n')}`);
  }
}

async function removeHost(hostId: string, _options: unknown, command: Command): Promise<void> {
  const removing = apiOf(command).runJob<Removed>(`/coppice/v1/hosts/${encodeURIComponent(hostId)}/removal`);
  const removed = await withProgress(`Removing ${hostId}; this waits out its lease`, removing);
  print(command, removed, () => {
    console.log(`Removed ${hostId}.`);
    if (removed.sandboxes) console.log(`Its ${removed.sandboxes} running sandbox(es) go back to durable checkpoints.`);
    if (removed.snapshotsNotDurable) console.log(`It had not uploaded ${removed.snapshotsNotDurable} snapshot(s).`);
  });
}

const expiredNames = {
  rollouts: 'rollout(s)',
  episodes: 'episode(s) of no rollout',
  lineage: 'record(s) of lineage',
  taskTemplates: 'task template(s)',
};

async function collect({ dryRun }: { dryRun?: true }, command: Command): Promise<void> {
  const collecting = apiOf(command).runJob<Collected>(`/coppice/v1/gc${dryRun ? '/dry-run' : ''}`);
  const collected = await withProgress(
    dryRun ? 'Counting' : 'Collecting; what is unused goes after a grace period, 10 minutes by default',
    collecting,
  );
  const { objects, bytes, expired = {} } = collected;
  print(command, collected, () => {
    console.log(`${dryRun ? 'Would delete' : 'Deleted'} ${objects} object(s), ${(bytes / 2 ** 20).toFixed(1)} MiB.`);
    const ended = Object.entries(expired).map(([kind, count]) => `${count} ${expiredNames[kind as ExpiredKind]}`);
    if (ended.length > 0) console.log(`Past their retention: ${ended.join(', ')}.`);
  });
}

export function addFleetCommands(program: Command): void {
  const hosts = withServerFlags(program.command('hosts'))
    .description('show the fleet, or drain or remove a host')
    .addHelpText('after', examples('hosts --json', 'hosts drain gpu-7'))
    .action(listHosts);
  hosts
    .command('drain <host>')
    .description("move a host's sandboxes away, with their processes, and place no more on it")
    .action(drainHost);
  hosts
    .command('undrain <host>')
    .description('place sandboxes on a host again')
    .action((hostId: string, _options, command: Command) => apiOf(command).call('DELETE', drainPath(hostId)));
  hosts
    .command('remove <host>')
    .description('retire a dead host, so that its sandboxes and collection no longer wait for it')
    .action(removeHost);

  withServerFlags(program.command('gc'))
    .description('delete what nothing refers to from the object store; this also runs hourly')
    .option('--dry-run', 'count what would go, and delete nothing')
    .action(collect);
}
