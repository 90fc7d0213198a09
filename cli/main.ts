import { Command } from 'commander';
import { messageOf } from '../domain/errors.js';

import { addEpisodeCommands } from './episodes.js';
import { addFleetCommands } from './fleet.js';
import { rememberedPort, sdkExports, withLocalSecrets } from './local-settings.js';
import { examples } from './flags.js';
import { plainLines } from './output.js';
import { addRolloutCommands } from './rollout.js';
import { addSandboxCommands } from './sandbox/lifecycle.js';
import { addSelfTestCommand } from './selftest/command.js';
import { clientConfigOf, clusterFlags, configOf, withFlags } from './settings.js';
import { addSnapshotCommands } from './snapshot.js';
import { addTaskCommands } from './tasks.js';
import { addKeyCommands, addTeamCommands } from './teams.js';
import { addTemplateCommands } from './template.js';
import { addTreeCommand } from './tree.js';

const program = new Command('coppice')
  .description('MicroVM sandboxes that pause, snapshot and fork.')
  .option('--config <file>', 'settings in TOML, beneath variables and flags [COPPICE_CONFIG]')
  .configureHelp({ showGlobalOptions: true })
  .showHelpAfterError('Add --help to see what the command takes.')
  .addHelpText(
    'after',
    examples('up', 'sandbox shell $(coppice sandbox create)', 'rollout examples/tasks --policy oracle --group 4'),
  );

/** Servers are loaded only by the commands that run them, so the others start quickly. */
const servers = () => import('./serve.js');

withFlags(program.command('up'), 'port', 'dataDir', 'vmm', 'hosts', 'listen', ...clusterFlags)
  .description('set up whatever is missing, and run everything on this machine')
  .action(async (_options, command: Command) => {
    await (await servers()).up(configOf(command));
    process.exit(0);
  });

withFlags(program.command('env'), 'port', 'dataDir')
  .description('print the variables that point the E2B SDKs here')
  .action((_options, command: Command) => {
    const config = clientConfigOf(command);
    if (!rememberedPort(config) && config.apiKey === undefined) {
      console.error(
        `Coppice has not been started on ${config.dataDir}. Use the user and --data-dir of \`coppice up\`.`,
      );
    }
    console.log(sdkExports(withLocalSecrets(config)));
  });

withFlags(program.command('doctor'), 'dataDir', 'vmm')
  .description('check this machine, and change nothing')
  .action(async (_options, command: Command) => {
    const { doctor } = await import('./doctor.js');
    process.exitCode = doctor(configOf(command)) ? 0 : 1;
  });

withFlags(program.command('setup'), 'vmm')
  .description('do the set-up of `up`, and start nothing')
  .option('--image', "for a container's image: all that a host needs, less the guests' files, which need mounts")
  .option('--buildkit', 'also make the image in which BuildKit runs, which is otherwise made on first need')
  .action(async ({ image = false, buildkit }: { image?: boolean; buildkit?: boolean }, command: Command) => {
    const { setUp } = await import('../infra/setup/setup.js');
    await setUp(configOf(command), { temporal: !image, vms: true, image, buildKit: buildkit });
  });

withFlags(program.command('api'), 'port', 'listen', ...clusterFlags)
  .description('run one API replica of a cluster')
  .action(async (_options, command: Command) => (await servers()).serveRole('api', configOf(command)));

withFlags(program.command('worker'), ...clusterFlags)
  .description('run one control worker of a cluster')
  .action(async (_options, command: Command) => (await servers()).serveRole('worker', configOf(command)));

withFlags(program.command('host'), 'dataDir', 'vmm', 'listen', 'hostId', 'hostPort', 'hostUrl', ...clusterFlags)
  .description('run VMs on this machine for a cluster')
  .action(async (_options, command: Command) => {
    await (await servers()).serveHost(configOf(command));
    process.exit(0);
  });

addSandboxCommands(program);
addTreeCommand(program);
addSnapshotCommands(program);
addTemplateCommands(program);
addTaskCommands(program);
addRolloutCommands(program);
addEpisodeCommands(program);
addFleetCommands(program);
addSelfTestCommand(program);
addTeamCommands(program);
addKeyCommands(program);

function hintFor(error: unknown): string {
  const message = messageOf(error);
  if (/^Sandbox \S+ was not found$/.test(message)) return '\n`coppice sandbox ls` shows those that are alive.';
  if (/^Sandbox \S+ is paused$/.test(message)) return '\n`coppice sandbox resume` starts it again.';
  return /^Template '.*' not found$/.test(message)
    ? '\n`coppice template list` and `coppice snapshot ls` show what there is.'
    : '';
}

try {
  await program.parseAsync();
} catch (error) {
  console.error(`coppice: ${plainLines(messageOf(error)).join('\n')}${hintFor(error)}`);
  process.exit(1);
}
