import { setCurrentDetails, upsertMemo, upsertSearchAttributes } from '@temporalio/workflow';
import { CoppiceError, keyWasUsedOtherwise } from '../../domain/errors.js';
import { limits } from '../../domain/limits.js';
import { type EventNote, kindOfTransition, type LifecycleEvent, withEvent } from '../../domain/sandbox/events.js';
import {
  firstStatus,
  type Idempotency,
  type Operation,
  type Placement,
  type Remembered,
  type SandboxInput,
  type SandboxRecord,
  type SandboxSpec,
  type SandboxStatus,
} from '../../domain/sandbox/sandbox.js';
import { type SandboxEvent, sandboxLifecycle } from '../../domain/sandbox/states.js';
import { changingAttributes, listAttributes } from '../../domain/sandbox/visibility.js';
import { stateAfter } from '../shared/events.js';

/** Keeps what a run hands to the next well under Temporal's limit on a payload. */
const maxRememberedChildren = 2000;

type StatusChange = Partial<Omit<SandboxStatus, 'state' | 'revision'>>;

/** All that one sandbox's workflow knows. Each change shows at once in its memo and search attributes. */
export class SandboxLedger {
  readonly spec: SandboxSpec;
  #status: SandboxStatus;
  #epoch: number;
  #sequence: number;
  readonly #remembered: Remembered[];

  constructor(
    readonly input: SandboxInput,
    private readonly onEvent: (event: LifecycleEvent) => void,
  ) {
    this.spec = input.spec;
    this.#status = input.status ?? firstStatus(input);
    this.#epoch = input.carried?.epoch ?? this.#status.placement?.epoch ?? 0;
    this.#sequence = input.carried?.sequence ?? 0;
    this.#remembered = [...(input.carried?.remembered ?? [])];
    this.#describe();
  }

  get status(): SandboxStatus {
    return this.#status;
  }

  get record(): SandboxRecord {
    return { spec: this.spec, status: this.#status };
  }

  get placement(): Placement {
    if (!this.#status.placement) throw new CoppiceError('WrongState', `Sandbox ${this.spec.sandboxId} has not started`);
    return this.#status.placement;
  }

  /** Changes anything but the state. */
  change(change: StatusChange, note?: EventNote): void {
    this.#publish({ ...this.#status, ...change }, note);
  }

  /** Makes one of the transitions in domain/sandbox/states.ts. */
  apply(event: SandboxEvent, change: StatusChange = {}): void {
    const status = { ...this.#status, ...change, state: stateAfter(sandboxLifecycle, event, this.#status.state) };
    // One that never started is nobody's concern.
    const kind = status.placement && status.state !== this.#status.state ? kindOfTransition[event] : undefined;
    this.#publish(status, kind && { kind });
  }

  /** Leaves a sandbox that has no VM paused at its checkpoint, in place of restoring it. */
  park(change: StatusChange = {}): void {
    this.apply('park', { pause: { at: Date.now(), diskOnly: false }, ...change });
  }

  #publish(status: SandboxStatus, note?: EventNote): void {
    const events = note && withEvent(status.events, { ...note, at: Date.now(), startedAt: status.startedAt });
    this.#status = { ...status, revision: status.revision + 1, events: events ?? status.events };
    upsertMemo({ status: this.#status });
    upsertSearchAttributes(changingAttributes(this.record, Date.now()));
    this.#describe();
    for (const event of events?.slice(-1) ?? []) this.onEvent(event);
  }

  /** One that an earlier release started lacks some of the attributes that never change. */
  index(): void {
    upsertSearchAttributes([...changingAttributes(this.record, Date.now()), ...listAttributes(this.spec)]);
  }

  #describe(): void {
    const { state, placement, checkpoint, recoveryCount } = this.#status;
    const lines = [
      `**${state}**${placement ? ` on ${placement.hostId}, epoch ${placement.epoch}` : ''}`,
      checkpoint && `Newest checkpoint: ${checkpoint.snapshotId}, ${new Date(checkpoint.takenAt).toISOString()}`,
      recoveryCount > 0 && `Recoveries: ${recoveryCount}`,
    ];
    setCurrentDetails(lines.filter(Boolean).join('\n\n'));
  }

  /** An epoch is one stay on a host. Hosts and the store refuse whatever carries an older one. */
  nextEpoch(): number {
    return ++this.#epoch;
  }

  skipEpochsUpTo(epoch: number): void {
    this.#epoch = Math.max(this.#epoch, epoch);
  }

  /** Numbers the calls to a host, so that it can tell a late one from a new one. */
  nextSequence(): number {
    return ++this.#sequence;
  }

  /** Runs `work` unless a call with this key has already succeeded. The oldest keys are forgotten, at the limits below. */
  async once<Result extends Remembered['result']>(
    { operationId, idempotency }: Operation & { readonly idempotency?: Idempotency },
    work: () => Promise<Result>,
  ): Promise<Result> {
    const { key, fingerprint } = idempotency ?? { key: operationId, fingerprint: '' };
    const earlier = this.#remembered.find((entry) => entry.key === key);
    if (earlier && earlier.fingerprint !== fingerprint) throw keyWasUsedOtherwise();
    if (earlier) return earlier.result as Result;
    const result = await work();
    this.#remembered.push({ key, fingerprint, result });
    const children = (): number =>
      this.#remembered.reduce((sum, entry) => sum + ('children' in entry.result ? entry.result.children.length : 0), 0);
    while (this.#remembered.length > limits.idempotencyKeysPerSandbox || children() > maxRememberedChildren) {
      this.#remembered.shift();
    }
    return result;
  }

  nextRun(): SandboxInput {
    const carried = { epoch: this.#epoch, sequence: this.#sequence, remembered: this.#remembered };
    return { ...this.input, status: this.#status, carried };
  }
}
