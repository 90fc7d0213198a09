import { type Command, Option } from 'commander';
import { messageOf } from '../../domain/errors.js';
import type { NodeView } from '../../domain/http/views.js';
import { examples, pairs, whole } from '../flags.js';
import { print, printTable, withProgress } from '../output.js';
import { apiOf, withServerFlags } from '../settings.js';
import { addInsideCommands } from './inside.js';
import { timeOnResume } from './time-left.js';

interface Options {
  readonly timeout: number;
  readonly wait?: string;
  readonly count?: number;
  readonly name?: string;
  readonly env?: Record<string, string>;
  readonly metadata?: Record<string, string>;
  readonly internet?: boolean;
  readonly autoPause?: true;
}

const pathOf = (sandboxId: string): string => `/sandboxes/${encodeURIComponent(sandboxId)}`;
const waitQuery = ({ wait }: Options): string => (wait ? `?wait=${wait}` : '');
const defaultTimeoutSeconds = 3600;

const timeoutFlag = (): Option =>
  new Option('--timeout <seconds>', 'how long it lives').argParser(whole).default(defaultTimeoutSeconds);
const waitFlag = (): Option =>
  new Option('--wait <level>', 'return once the data has got this far').choices(['held', 'local', 'durable']);

/** Goes on past a failure, and then fails with all of them. */
export async function forEach(
  ids: readonly string[],
  command: Command,
  what: string,
  work: (id: string) => Promise<unknown>,
): Promise<void> {
  const done: string[] = [];
  const faults: string[] = [];
  for (const id of ids) {
    await withProgress(`${what} ${id}`, work(id)).then(
      () => done.push(id),
      (error: unknown) => faults.push(messageOf(error)),
    );
  }
  print(command, done, () => done.forEach((id) => console.log(id)));
  if (faults.length > 0) throw new Error(faults.join('\n'));
}

async function create(templateID: string | undefined, options: Options, command: Command): Promise<void> {
  const { timeout, env: envVars, metadata, internet, autoPause } = options;
  const body = {
    templateID: templateID ?? 'base',
    timeout,
    envVars,
    metadata,
    allow_internet_access: internet,
    autoPause,
  };
  const { sandboxID } = await withProgress(
    'Creating',
    apiOf(command).call<{ sandboxID: string }>('POST', '/v2/sandboxes', body),
  );
  print(command, { sandboxId: sandboxID }, () => console.log(sandboxID));
}

async function list({ metadata = {} }: Options, command: Command): Promise<void> {
  const all = await apiOf(command).list<NodeView>('/coppice/v1/sandboxes');
  const views = all.filter((view) => Object.entries(metadata).every(([key, value]) => view.metadata[key] === value));
  const rows = views.map((view) => [
    view.sandboxId,
    view.state,
    view.hostId ?? '-',
    view.templateName ?? view.templateId,
    view.parentId ?? '-',
    view.createdAt,
    Object.entries(view.metadata)
      .map((pair) => pair.join('='))
      .join(' ')
      .slice(0, 60),
  ]);
  print(command, views, () =>
    printTable([['SANDBOX', 'STATE', 'HOST', 'TEMPLATE', 'PARENT', 'CREATED', 'METADATA'], ...rows]),
  );
}

async function fork(id: string, { count, timeout }: Options, command: Command): Promise<void> {
  type Child = { sandbox?: { sandboxID: string }; error?: { message: string } };
  const children = await withProgress(
    'Forking',
    apiOf(command).call<Child[]>('POST', `${pathOf(id)}/fork`, { count, timeout }),
  );
  const ids = children.flatMap(({ sandbox }) => sandbox?.sandboxID ?? []);
  print(command, ids, () => ids.forEach((child) => console.log(child)));
  const faults = children.flatMap(({ error }) => error?.message ?? []);
  if (faults.length > 0) throw new Error(`${faults.length} of ${children.length} did not start: ${faults[0] ?? ''}`);
}

export function addSandboxCommands(program: Command): void {
  const sandbox = program.command('sandbox').description('create, use, fork and remove sandboxes');
  const subcommand = (usage: string, description: string): Command =>
    withServerFlags(sandbox.command(usage)).description(description);

  subcommand('create [template]', 'start a sandbox from a template or a snapshot (default: base), and print its id')
    .addOption(timeoutFlag())
    .option('-e, --env <name=value>', 'set a variable; may be repeated', pairs)
    .option('-m, --metadata <key=value>', 'label it; may be repeated', pairs)
    .option('--no-internet', 'allow no outbound traffic')
    .option('--auto-pause', 'pause at the timeout, instead of ending')
    .addHelpText('after', examples('sandbox create', 'sandbox create my-template --timeout 600 -m owner=ada'))
    .action(create);

  subcommand('ls', 'show the sandboxes that are alive')
    .option('-m, --metadata <key=value>', 'only those with this label', pairs)
    .action(list);

  addInsideCommands(sandbox);

  subcommand('pause <ids...>', 'stop sandboxes, keeping their memory and processes')
    .addOption(waitFlag())
    .action((ids: string[], options: Options, command: Command) =>
      forEach(ids, command, 'Pausing', (id) => apiOf(command).call('POST', `${pathOf(id)}/pause${waitQuery(options)}`)),
    );

  subcommand('resume <ids...>', 'start paused sandboxes again')
    .option('--timeout <seconds>', 'how long it lives (default: what it had left, and at least 3600)', whole)
    .action((ids: string[], { timeout: given }: Partial<Options>, command: Command) =>
      forEach(ids, command, 'Resuming', async (id) => {
        const api = apiOf(command);
        const timeout = given ?? (await timeOnResume(api, id, defaultTimeoutSeconds));
        return api.call('POST', `/v2${pathOf(id)}/connect`, { timeout });
      }),
    );

  subcommand('fork <id>', "copy a running sandbox, and print the copies' ids")
    .option('-n, --count <count>', 'how many (default: 1)', whole)
    .addOption(timeoutFlag())
    .addHelpText('after', examples('sandbox fork $id -n 4'))
    .action(fork);

  subcommand('snapshot <id>', "save a running sandbox, and print the snapshot's id")
    .option('--name <name[:tag]>', 'call it this')
    .addOption(waitFlag())
    .addHelpText('after', examples('sandbox snapshot $id --name tests-pass --wait durable'))
    .action(async (id: string, options: Options, command: Command) => {
      const saving = apiOf(command).call<{ snapshotID: string }>(
        'POST',
        `${pathOf(id)}/snapshots${waitQuery(options)}`,
        { name: options.name },
      );
      const { snapshotID } = await withProgress('Saving', saving);
      print(command, { snapshotId: snapshotID }, () => console.log(snapshotID));
    });

  subcommand('rollback <id> <snapshot>', 'return a running sandbox to one of its own snapshots')
    .addHelpText('after', examples('sandbox rollback $id tests-pass'))
    .action((id: string, snapshotID: string, _options, command: Command) =>
      forEach([id], command, 'Rolling back', () =>
        apiOf(command).call('POST', `/coppice/v1${pathOf(id)}/rollback`, { snapshotID }),
      ),
    );

  subcommand('rm <ids...>', 'kill sandboxes; their forks and snapshots stay').action(
    (ids: string[], _options, command: Command) =>
      forEach(ids, command, 'Killing', (id) => apiOf(command).call('DELETE', pathOf(id))),
  );
}
