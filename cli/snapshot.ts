import type { Command } from 'commander';
import { print, printTable } from './output.js';
import { forEach } from './sandbox/lifecycle.js';
import { apiOf, withServerFlags } from './settings.js';

interface Listed {
  readonly snapshotID: string;
  readonly sandboxID: string;
  readonly createdAt: string;
}

export function addSnapshotCommands(program: Command): void {
  const snapshot = program
    .command('snapshot')
    .description('list and delete snapshots; `coppice sandbox snapshot` takes one');

  withServerFlags(snapshot.command('ls'))
    .description('show the snapshots, newest first')
    .option('--sandbox <id>', 'only those of this sandbox')
    .action(async ({ sandbox }: { sandbox?: string }, command: Command) => {
      const listed = await apiOf(command).list<Listed>(
        `/snapshots${sandbox ? `?sandboxID=${encodeURIComponent(sandbox)}` : ''}`,
      );
      const views = listed.map(({ snapshotID, sandboxID, createdAt }) => ({
        snapshotId: snapshotID,
        sandboxId: sandboxID,
        createdAt,
      }));
      print(command, views, () =>
        printTable([['SNAPSHOT', 'SANDBOX', 'TAKEN'], ...views.map((view) => Object.values(view))]),
      );
    });

  withServerFlags(snapshot.command('rm <ids...>'))
    .description('delete snapshots; sandboxes that run from them go on')
    .action((ids: string[], _options, command: Command) =>
      forEach(ids, command, 'Deleting', async (id) => {
        // The route that deletes takes templates too, and a slip here must not cost one.
        const [found, ...others] = await apiOf(command).list<Listed>(`/snapshots?name=${encodeURIComponent(id)}`);
        if (!found) throw new Error(`There is no snapshot ${id}; \`coppice snapshot ls\` shows them`);
        for (const { snapshotID } of [found, ...others]) {
          await apiOf(command).call('DELETE', `/templates/${encodeURIComponent(snapshotID)}`);
        }
      }),
    );
}
