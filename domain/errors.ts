/** Every expected failure: whether the same call may succeed later, and its HTTP status. */
export const errorTable = {
  BadRequest: { status: 400, retryable: false },
  Unsupported: { status: 400, retryable: false },
  Unauthorized: { status: 401, retryable: false },
  Forbidden: { status: 403, retryable: false },
  NotFound: { status: 404, retryable: false },
  SandboxNotFound: { status: 404, retryable: false },
  TemplateNotFound: { status: 404, retryable: false },
  WrongState: { status: 409, retryable: false },
  IdempotencyMismatch: { status: 409, retryable: false, code: 'idempotency_request_mismatch' },
  WrongPosition: { status: 409, retryable: false, code: 'wrong_position' },
  NeedsBuildKit: { status: 422, retryable: false },
  SetupFailed: { status: 422, retryable: false },
  PolicyFailed: { status: 500, retryable: false },
  StaleEpoch: { status: 409, retryable: false },
  SnapshotLost: { status: 410, retryable: false },
  QuotaExceeded: { status: 429, retryable: true, code: 'quota_exceeded' },
  Busy: { status: 429, retryable: true },
  Internal: { status: 500, retryable: false },
  Corrupt: { status: 500, retryable: false },
  StoreRefused: { status: 500, retryable: false },
  VmFailed: { status: 500, retryable: false },
  VmLost: { status: 500, retryable: false },
  HostLost: { status: 500, retryable: false },
  SnapshotNotHere: { status: 500, retryable: false },
  HostFull: { status: 503, retryable: true },
  HostSilent: { status: 503, retryable: true },
  NoCapacity: { status: 503, retryable: true },
  Unavailable: { status: 503, retryable: true },
  OutcomeUnknown: { status: 504, retryable: false },
  NoDiskSpace: { status: 507, retryable: false },
} as const satisfies Record<string, { status: number; retryable: boolean; code?: string }>;

export type ErrorType = keyof typeof errorTable;

/** An error as it travels in a result, a history or an RPC. */
export interface Problem {
  readonly type: ErrorType;
  readonly message: string;
}

export class CoppiceError extends Error implements Problem {
  override readonly name = 'CoppiceError';

  constructor(
    readonly type: ErrorType,
    message: string,
    options?: ErrorOptions,
  ) {
    super(message, options);
  }
}

export const messageOf = (error: unknown): string => (error instanceof Error ? error.message : String(error));

export function errnoOf(error: unknown): string | undefined {
  return error instanceof Error && 'code' in error && typeof error.code === 'string' ? error.code : undefined;
}

const isErrorType = (type: unknown): type is ErrorType => typeof type === 'string' && Object.hasOwn(errorTable, type);

/** Looks through the wrappers that Temporal adds for the first error with a type from the table. */
export function problemOf(error: unknown): Problem {
  let innermost = error;
  for (let link = error; link instanceof Error; link = link.cause) {
    if ('type' in link && isErrorType(link.type)) return { type: link.type, message: link.message };
    if (errnoOf(link) === 'ENOSPC') return { type: 'NoDiskSpace', message: `The disk is full: ${link.message}` };
    innermost = link;
  }
  return { type: 'Internal', message: messageOf(innermost) };
}

export const hasType = (error: unknown, ...types: ErrorType[]): boolean => types.includes(problemOf(error).type);

/** In the fleet, or in the team's quota. */
export const lacksRoom = (error: unknown): boolean => hasType(error, 'NoCapacity', 'QuotaExceeded');

export const sandboxNotFound = (sandboxId: string, detail = ''): CoppiceError =>
  new CoppiceError('SandboxNotFound', `Sandbox ${sandboxId} was not found${detail && `: ${detail}`}`);

export const unsupported = (feature: string): CoppiceError =>
  new CoppiceError('Unsupported', `Coppice does not support ${feature}`);

export const hostIsAlive = (hostId: string): CoppiceError =>
  new CoppiceError('WrongState', `Host ${hostId} is alive. Drain it and stop it before you remove it`);

export const keyWasUsedOtherwise = (): CoppiceError =>
  new CoppiceError('IdempotencyMismatch', 'This Idempotency-Key was used with a different request');
