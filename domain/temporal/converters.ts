/** Keeps from Temporal what it would not take. Workers, the workflow bundle and clients load this by its path. */
import {
  ApplicationFailure,
  DefaultFailureConverter,
  DefaultPayloadConverter,
  type Payload,
  type ProtoFailure,
} from '@temporalio/common';
import type { ErrorType } from '../errors.js';
import { limits } from '../limits.js';
import { abridged } from '../text.js';

const maxTypeLength = 200;
const maxCauses = 8;

function bounded(failure: ProtoFailure, causesLeft = maxCauses): ProtoFailure {
  const { message, stackTrace, cause, applicationFailureInfo: info } = failure;
  return {
    ...failure,
    message: message && abridged(message, limits.failureLength),
    stackTrace: stackTrace && abridged(stackTrace, limits.messageLength),
    cause: cause && causesLeft > 0 ? bounded(cause, causesLeft - 1) : undefined,
    ...(info?.type && { applicationFailureInfo: { ...info, type: abridged(info.type, maxTypeLength) } }),
  };
}

/** A failure's texts are protobuf strings. One that is not UTF-8 ends the worker, and again at every retry. */
class BoundedFailures extends DefaultFailureConverter {
  override errorToFailure(...given: Parameters<DefaultFailureConverter['errorToFailure']>): ProtoFailure {
    return bounded(super.errorToFailure(...given));
  }
}

/** A workflow task with too large a payload would fail for ever. This fails only the call that the payload is for. */
class BoundedPayloads extends DefaultPayloadConverter {
  override toPayload(...given: Parameters<DefaultPayloadConverter['toPayload']>): Payload {
    const payload = super.toPayload(...given);
    const bytes = payload.data?.length ?? 0;
    if (bytes <= limits.payloadBytes) return payload;
    const message = `A value has ${bytes} bytes as JSON, and Temporal takes at most ${limits.payloadBytes}`;
    throw ApplicationFailure.nonRetryable(message, 'BadRequest' satisfies ErrorType);
  }
}

export const failureConverter = new BoundedFailures();
export const payloadConverter = new BoundedPayloads();
