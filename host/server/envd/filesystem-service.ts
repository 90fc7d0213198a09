import { posix } from 'node:path';
import type { MessageInitShape } from '@bufbuild/protobuf';
import { Code, ConnectError, type HandlerContext, type ServiceImpl } from '@connectrpc/connect';
import { ignore } from '../../../domain/async.js';
import { randomId } from '../../../domain/keys.js';
import { isGuestError } from '../../guest/agent.js';
import {
  type FileEntry,
  type GuestFiles,
  type GuestUser,
  isDirectory,
  isLink,
  listingBudget,
  listingTooLarge,
} from '../../guest/files.js';
import { Watcher } from '../../guest/watcher.js';
import type { LiveSandbox } from '../../sandboxes/live-sandbox.js';
import { explained, resolvePath, sandboxOf, userNameOf } from './context.js';
import { EventStream } from './event-stream.js';
import {
  type EntrySchema,
  type EventSchema,
  EventType,
  type Filesystem,
  FileType,
  type WatchRequest,
  type WatchResponseSchema,
} from './gen/filesystem_pb.js';

type Entry = MessageInitShape<typeof EntrySchema>;
type Event = MessageInitShape<typeof EventSchema>;

const eventTypes = {
  create: EventType.CREATE,
  write: EventType.WRITE,
  remove: EventType.REMOVE,
  rename: EventType.RENAME,
  chmod: EventType.CHMOD,
};
/** The year 9999, past which a protobuf timestamp cannot be written. */
const maxSeconds = 253402300799n;

/** A link counts as what it leads to, unless that is nothing. */
function typeOf(targetMode: number): FileType {
  if (targetMode === 0) return FileType.SYMLINK;
  return isDirectory(targetMode) ? FileType.DIRECTORY : FileType.FILE;
}

function typeLetterOf(mode: number): string {
  if (isDirectory(mode)) return 'd';
  return isLink(mode) ? 'L' : '-';
}

function toEntry(path: string, entry: FileEntry): Entry {
  const { mode, targetMode, modified, size, owner, group, metadata } = entry;
  const letters = Array.from('rwxrwxrwx', (letter, bit) => (mode & (0o400 >> bit) ? letter : '-')).join('');
  const isValidTime = modified.seconds >= 0n && modified.seconds <= maxSeconds && modified.nanos < 1e9;
  return {
    path,
    size,
    owner,
    group,
    metadata,
    name: posix.basename(path) || '/',
    type: typeOf(targetMode),
    mode: targetMode & 0o777,
    permissions: typeLetterOf(mode) + letters,
    modifiedTime: isValidTime ? modified : {},
    symlinkTarget: isLink(mode) ? entry.linkTarget : undefined,
    isSymlink: isLink(mode),
  };
}

interface Target {
  readonly sandbox: LiveSandbox;
  readonly files: GuestFiles;
  readonly user: GuestUser;
  readonly path: string;
}

function at<Value>(context: HandlerContext, path: string, work: (target: Target) => Promise<Value>): Promise<Value> {
  return explained(path, async () => {
    const sandbox = sandboxOf(context);
    const user = await sandbox.guest.files.findUser(userNameOf(context));
    return work({ sandbox, files: sandbox.guest.files, user, path: resolvePath(sandbox, user, path) });
  });
}

const describe = async (files: GuestFiles, path: string): Promise<Entry> => toEntry(path, await files.stat(path));

async function listTree(files: GuestFiles, root: string, maxDepth: number): Promise<Entry[]> {
  const entries: Entry[] = [];
  const budget = listingBudget();
  const visit = async (folder: string, depth: number): Promise<void> => {
    const children = await files.list(folder, budget).catch((error: unknown) => {
      if (depth > 1 && isGuestError(error, 'ENOENT', 'ENOTDIR')) return [];
      throw error;
    });
    for (const child of children.sort((a, b) => (a.name < b.name ? -1 : 1))) {
      const path = posix.join(folder, child.name);
      // Each entry repeats its folder's path, which the guest sent only once.
      budget.bytes -= folder.length;
      if (budget.bytes < 0) throw listingTooLarge();
      entries.push(toEntry(path, child));
      if (depth < maxDepth && isDirectory(child.mode)) await visit(path, depth + 1);
    }
  };
  await visit(root, 1);
  return entries;
}

interface Watch {
  readonly read: (wait: boolean) => Promise<Event[]>;
  readonly close: () => void;
}

function watch({ path: given, recursive, includeEntry }: WatchRequest, context: HandlerContext): Promise<Watch> {
  return at(context, given, async ({ sandbox, files, path }) => {
    const watcher = await Watcher.open(sandbox.guest, path, recursive);
    const read = async (wait: boolean): Promise<Event[]> => {
      const events: Event[] = [];
      for (const { name, kind } of await watcher.read(wait)) {
        const hasEntry = includeEntry && kind !== 'remove' && kind !== 'rename';
        const entry = hasEntry ? await describe(files, posix.join(path, name)).catch(ignore) : undefined;
        events.push({ name, type: eventTypes[kind], entry });
      }
      return events;
    };
    return { read, close: watcher.close.bind(watcher) };
  });
}

/** The agent bounds their number, as it does every open handle. */
const polledWatches = new WeakMap<LiveSandbox, Map<string, Watch>>();

function watchesOf(context: HandlerContext): Map<string, Watch> {
  const watches = polledWatches.get(sandboxOf(context)) ?? new Map<string, Watch>();
  polledWatches.set(sandboxOf(context), watches);
  return watches;
}

function findWatch(context: HandlerContext, watcherId: string): Watch {
  const found = watchesOf(context).get(watcherId);
  if (!found) throw new ConnectError(`watcher with id ${watcherId} not found`, Code.NotFound);
  return found;
}

export const filesystemService: ServiceImpl<typeof Filesystem> = {
  stat: (request, context) =>
    at(context, request.path, async ({ files, path }) => ({ entry: await describe(files, path) })),

  makeDir: (request, context) =>
    at(context, request.path, async ({ files, user, path }) => {
      try {
        await files.makeDirectory(path, user);
      } catch (error) {
        if (!isGuestError(error, 'EEXIST') || isDirectory((await files.stat(path)).targetMode)) throw error;
        throw new ConnectError(`'${path}' exists and is not a directory`, Code.InvalidArgument);
      }
      return { entry: await describe(files, path) };
    }),

  move: (request, context) =>
    at(context, request.source, async ({ sandbox, files, user, path }) => {
      const destination = resolvePath(sandbox, user, request.destination);
      await files.rename(path, destination, user);
      return { entry: await describe(files, destination) };
    }),

  remove: (request, context) => at(context, request.path, ({ files, path }) => files.remove(path).then(() => ({}))),

  listDir: (request, context) =>
    at(context, request.path, async ({ files, path }) => ({
      entries: await listTree(files, path, request.depth || 1),
    })),

  async *watchDir(request, context) {
    const { read, close } = await watch(request, context);
    const stream = new EventStream<MessageInitShape<typeof WatchResponseSchema>>(context);
    const produce = async (): Promise<never> => {
      for (;;) for (const value of await read(true)) await stream.send({ event: { case: 'filesystem', value } });
    };
    if (context.signal.aborted) close();
    context.signal.addEventListener('abort', close, { once: true });
    yield* stream.until(
      produce(),
      { event: { case: 'start', value: {} } },
      { event: { case: 'keepalive', value: {} } },
    );
  },

  async createWatcher(request, context) {
    const watcherId = randomId();
    watchesOf(context).set(watcherId, await watch(request, context));
    return { watcherId };
  },

  getWatcherEvents: ({ watcherId }, context) =>
    explained(undefined, async () => ({ events: await findWatch(context, watcherId).read(false) })),

  removeWatcher({ watcherId }, context) {
    findWatch(context, watcherId).close();
    watchesOf(context).delete(watcherId);
    return {};
  },
};
