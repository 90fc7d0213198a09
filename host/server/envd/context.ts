import { posix } from 'node:path';
import { Code, ConnectError, createContextKey, type HandlerContext } from '@connectrpc/connect';
import { CoppiceError, errorTable, messageOf, problemOf } from '../../../domain/errors.js';
import { isGuestError } from '../../guest/agent.js';
import { type GuestUser, maxPathLength } from '../../guest/files.js';
import type { LiveSandbox } from '../../sandboxes/live-sandbox.js';

export const sandboxKey = createContextKey<LiveSandbox | undefined>(undefined);

export function sandboxOf(context: HandlerContext): LiveSandbox {
  const sandbox = context.values.get(sandboxKey);
  if (!sandbox) throw new ConnectError('The sandbox was not found', Code.Unavailable);
  return sandbox;
}

/** Basic authentication here only picks a user; it proves nothing. */
export function userNameOf(context: HandlerContext): string {
  const encoded = /^Basic (.*)$/.exec(context.requestHeader.get('authorization') ?? '')?.[1] ?? '';
  const [name = ''] = Buffer.from(encoded, 'base64').toString().split(':');
  return name || sandboxOf(context).defaults.user;
}

/** Relative paths and `~` start at the user's home. Only an empty path means the working directory. */
export function resolvePath(sandbox: LiveSandbox, user: GuestUser, path: string): string {
  if (path.includes('\0')) throw new CoppiceError('BadRequest', 'A path may not hold a NUL byte');
  const given = path || sandbox.defaults.workdir;
  const resolved = posix.resolve('/', user.home, given.replace(/^~(\/|$)/, './'));
  if (resolved.length <= maxPathLength) return resolved;
  throw new CoppiceError('BadRequest', `A path may have at most ${maxPathLength} bytes`);
}

export interface Failure {
  readonly status: number;
  readonly code: Code;
  readonly message: string;
}

const codesByStatus: Readonly<Record<number, Code>> = {
  400: Code.InvalidArgument,
  401: Code.Unauthenticated,
  403: Code.PermissionDenied,
  404: Code.NotFound,
  409: Code.AlreadyExists,
  429: Code.ResourceExhausted,
  503: Code.Unavailable,
};

/** What a caller's own path or command can cause. Anything else is a 500. */
const statusesByErrno: Readonly<Record<string, number>> = {
  ENOENT: 404,
  ESRCH: 404,
  ENOTDIR: 400,
  EISDIR: 400,
  EINVAL: 400,
  ELOOP: 400,
  ENAMETOOLONG: 400,
  E2BIG: 400,
  ENOEXEC: 400,
  EBUSY: 400,
  ETXTBSY: 400,
  EXDEV: 400,
  ENXIO: 400,
  ENOTSUP: 400,
  EPERM: 403,
  EACCES: 403,
  EROFS: 403,
  EEXIST: 409,
  ENOTEMPTY: 409,
  EMFILE: 429,
  ENOSPC: 507,
  EDQUOT: 507,
};

/** `subject` is what a failed system call was about. */
export function failureOf(error: unknown, subject?: string): Failure {
  const status = isGuestError(error) ? (statusesByErrno[error.errno] ?? 500) : errorTable[problemOf(error).type].status;
  const message = isGuestError(error) && subject ? `'${subject}': ${error.message}` : messageOf(error);
  return { status, code: codesByStatus[status] ?? Code.Internal, message };
}

export function toConnectError(error: unknown, subject?: string): ConnectError {
  if (error instanceof ConnectError) return error;
  const { code, message } = failureOf(error, subject);
  return new ConnectError(message, code);
}

export async function explained<Value>(subject: string | undefined, work: () => Promise<Value>): Promise<Value> {
  try {
    return await work();
  } catch (error) {
    throw toConnectError(error, subject);
  }
}
