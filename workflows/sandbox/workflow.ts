import {
  allHandlersFinished,
  CancellationScope,
  condition,
  defineSignal,
  defineUpdate,
  isCancellation,
  makeContinueAsNewFunc,
  setHandler,
} from '@temporalio/workflow';
import { CoppiceError } from '../../domain/errors.js';
import type { AnswerOf, RequestOf, ResultOf, SandboxSignals, UpdateName } from '../../domain/sandbox/messages.js';
import type { SandboxInput, SandboxRecord } from '../../domain/sandbox/sandbox.js';
import { presentationOf } from '../../domain/sandbox/visibility.js';
import { eventually } from '../shared/activity-options.js';
import { toFailure } from '../shared/failures.js';
import { SandboxEntity } from './entity.js';

type Handlers = { [Name in UpdateName]: (request: RequestOf<Name>) => Promise<ResultOf<Name>> };

function durationOf({ timeoutMs }: { timeoutMs: number }): number {
  if (!Number.isFinite(timeoutMs) || timeoutMs < 0) throw new CoppiceError('BadRequest', 'timeoutMs must be 0 or more');
  return timeoutMs;
}

function handlersOf(entity: SandboxEntity): Handlers {
  const { operations, ledger } = entity;
  const none = (): undefined => undefined;
  return {
    async started() {
      await condition(() => ledger.status.state !== 'starting');
      if (entity.startProblem) throw new CoppiceError(entity.startProblem.type, entity.startProblem.message);
    },
    connect: (request) => entity.operate(() => operations.connect({ ...request, timeoutMs: durationOf(request) })),
    setTimeout: (request) => entity.operate(operations.setTimeout.bind(operations, durationOf(request))).then(none),
    setRetention: ({ seconds }) => entity.operate(operations.setRetention.bind(operations, seconds)).then(none),
    setNetwork: (request) => entity.operate(() => operations.setNetwork(request.egress)).then(none),
    async pause(request) {
      const snapshot = await entity.operate(() => operations.pause(request));
      await entity.awaitLevel(snapshot, request.wait);
      return snapshot;
    },
    async checkpoint({ operationId, wait, keep }) {
      const snapshot = await entity.operate(() => operations.checkpoint(operationId, keep));
      await entity.awaitLevel(snapshot, wait);
      return snapshot;
    },
    async snapshot(request) {
      const result = await entity.operate(() => operations.snapshot(request));
      await entity.awaitLevel(result.snapshot, request.wait);
      return result;
    },
    fork: (request) => entity.operate(() => operations.fork({ ...request, timeoutMs: durationOf(request) })),
    rollback: ({ snapshot }) => entity.operate(() => operations.rollback(snapshot)).then(none),
    move: ({ operationId, hostId }) => entity.operate(() => operations.move(operationId, hostId)).then(none),
    kill: () => entity.end('killed', 'it was killed').then(none),
  };
}

function register<Name extends UpdateName>(entity: SandboxEntity, name: Name, handle: Handlers[Name]): void {
  const handler = async (request: RequestOf<Name>): Promise<AnswerOf<Name>> => {
    try {
      const result = await handle(request);
      return { result, record: entity.ledger.record };
    } catch (error) {
      throw toFailure(error);
    }
  };
  const validator: (request: RequestOf<Name>) => void = () => {
    try {
      if (name !== 'started') entity.requireAlive();
      // Refusing newcomers lets the handlers in progress finish, so that the next run can begin.
      if (name !== 'kill' && entity.isWindingDown) throw new CoppiceError('Busy', 'The workflow is continuing as new');
    } catch (error) {
      throw toFailure(error);
    }
  };
  setHandler(defineUpdate<AnswerOf<Name>, [RequestOf<Name>]>(name), handler, { validator });
}

/** The life of one sandbox. domain/sandbox/messages.ts lists its updates and signals. */
export async function sandbox(input: SandboxInput): Promise<SandboxRecord> {
  const entity = new SandboxEntity(input);
  const handlers = handlersOf(entity);
  for (const name of Object.keys(handlers) as UpdateName[]) register(entity, name, handlers[name]);
  setHandler(defineSignal('vmMissing' satisfies keyof SandboxSignals), entity.suspect.bind(entity));
  setHandler(defineSignal<[SandboxSignals['hostLost']]>('hostLost'), ({ hostId }) => {
    entity.suspect();
    entity.hosts.interrupt(hostId);
  });

  try {
    while (!entity.hasEnded) {
      await entity.live();
      await condition(allHandlersFinished);
      if (entity.hasUnfinishedBusiness) continue;
      const { memo, typedSearchAttributes } = presentationOf(entity.ledger.record, Date.now());
      await makeContinueAsNewFunc<typeof sandbox>({ memo, typedSearchAttributes })(entity.ledger.nextRun());
    }
  } catch (error) {
    if (!isCancellation(error) && !CancellationScope.current().consideredCancelled) throw error;
    await entity.end('killed', 'its workflow was cancelled');
  }

  return CancellationScope.nonCancellable(async () => {
    if (!entity.startProblem) await eventually.recordEnd(entity.ledger.record);
    await condition(allHandlersFinished);
    if (entity.startProblem) throw toFailure(new CoppiceError(entity.startProblem.type, entity.startProblem.message));
    return entity.ledger.record;
  });
}
