import { condition, defineUpdate, setHandler } from '@temporalio/workflow';
import { endReasons } from '../../domain/sandbox/events.js';
import type { AnswerOf, RequestOf, ResultOf, UpdateName } from '../../domain/sandbox/messages.js';
import { toFailure } from '../shared/failures.js';
import { timeoutOfRequest } from '../shared/requests.js';
import { continuingAsNew } from '../shared/runs.js';
import { fork } from './fork.js';
import { move } from './move.js';
import { connect, pause } from './pause.js';
import type { Sandbox } from './sandbox.js';
import { setNetwork, setRetention, setTimeout } from './settings.js';
import { checkpoint, rollback, snapshot } from './snapshots.js';

type Handlers = { [Name in UpdateName]: (sandbox: Sandbox, request: RequestOf<Name>) => Promise<ResultOf<Name>> };

async function started(sandbox: Sandbox): Promise<undefined> {
  await condition(() => sandbox.ledger.status.state !== 'starting');
  if (sandbox.startFailure) throw sandbox.startFailure;
}

async function kill(sandbox: Sandbox): Promise<undefined> {
  await sandbox.end('kill', endReasons.killed);
}

const handlers: Handlers = {
  started,
  connect,
  setTimeout: (sandbox, request) => setTimeout(sandbox, timeoutOfRequest(request)),
  setRetention: (sandbox, { seconds }) => setRetention(sandbox, seconds),
  setNetwork,
  pause,
  checkpoint,
  snapshot,
  fork,
  rollback: (sandbox, { snapshot }) => rollback(sandbox, snapshot),
  move,
  kill,
};

function handleUpdate<Name extends UpdateName>(sandbox: Sandbox, name: Name, handle: Handlers[Name]): void {
  const handler = async (request: RequestOf<Name>): Promise<AnswerOf<Name>> => {
    try {
      const result = await handle(sandbox, request);
      return { result, record: sandbox.ledger.record };
    } catch (error) {
      throw toFailure(error);
    }
  };
  const validator: (request: RequestOf<Name>) => void = () => {
    try {
      if (name !== 'started') sandbox.entity.requireOpen();
      if (name !== 'kill' && sandbox.isWindingDown) throw continuingAsNew();
    } catch (error) {
      throw toFailure(error);
    }
  };
  setHandler(defineUpdate<AnswerOf<Name>, [RequestOf<Name>]>(name), handler, { validator });
}

export function handleUpdates(sandbox: Sandbox): void {
  for (const name of Object.keys(handlers) as UpdateName[]) handleUpdate(sandbox, name, handlers[name]);
}
