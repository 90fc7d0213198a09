import { CancellationScope, log, patched } from '@temporalio/workflow';
import { problemOf } from '../../domain/errors.js';
import { endReasons } from '../../domain/sandbox/events.js';
import { expiryOf } from '../../domain/sandbox/sandbox.js';
import type { Chores } from '../shared/entity.js';
import { events } from '../shared/events.js';
import { newId } from '../shared/ids.js';
import { pauseInTurn } from './pause.js';
import type { Sandbox } from './sandbox.js';
import { checkpointInTurn } from './snapshots.js';

/** A chore that fails waits a quarter of the time that it has been failing, within these. */
const retryMs = { min: 3000, max: 300_000 };

/** What a sandbox does unasked: it starts, recovers, takes periodic checkpoints, and ends or pauses at its time. */
export class SandboxChores implements Chores {
  #waitUntil = 0;
  /** A longer rest, which lasts only while the sandbox stays as it was when its chores began to fail. */
  #backOff: { situation: string; since: number; until: number } | undefined;

  constructor(private readonly sandbox: Sandbox) {}

  dueAt(): number {
    const { entity, ledger, isLossSuspected } = this.sandbox;
    const { state, endAt } = ledger.status;
    if (entity.isEnding) return Infinity;
    if (state === 'paused' && !isLossSuspected) return this.#retentionEndsAt;
    const isUrgent = isLossSuspected || state === 'starting' || state === 'recovering';
    const restUntil = this.#backOff?.situation === this.#situation ? this.#backOff.until : 0;
    return Math.max(this.#waitUntil, restUntil, isUrgent ? 0 : Math.min(endAt, this.#checkpointDueAt));
  }

  hasMovedFrom(dueAt: number): boolean {
    return this.dueAt() !== dueAt;
  }

  run(): Promise<void> {
    return this.#doWhatIsDue().catch((error: unknown) => this.#retryLater(error));
  }

  async #doWhatIsDue(): Promise<void> {
    const { sandbox } = this;
    const { ledger } = sandbox;
    const { onTimeout, pausesDiskOnly } = ledger.spec;

    // First what needs no VM, so that a sandbox whose time is up is not restored only to be stopped.
    await sandbox.entity.takeTurn(async () => {
      if (this.#hasTimedOut() && onTimeout === 'kill') void sandbox.end('kill', endReasons.timedOut);
      else if (Date.now() >= this.#retentionEndsAt) void sandbox.end('kill', 'it was paused for too long');
      else await sandbox.checkSuspectedLoss();
      if (this.#hasTimedOut() && ledger.status.state === 'recovering') ledger.park();
    });

    // Taking this turn is also what starts a new sandbox, and restores a lost one.
    await sandbox.operate(async () => {
      if (this.#hasTimedOut() && onTimeout === 'pause') {
        await pauseInTurn(sandbox, { operationId: newId(), diskOnly: pausesDiskOnly });
      } else if (Date.now() >= this.#checkpointDueAt) {
        await checkpointInTurn(sandbox, newId());
      }
    });
    this.#backOff = undefined;
  }

  #hasTimedOut(): boolean {
    const { state, endAt } = this.sandbox.ledger.status;
    return state !== 'starting' && state !== 'paused' && Date.now() >= endAt;
  }

  get #retentionEndsAt(): number {
    return expiryOf(this.sandbox.ledger.status) ?? Infinity;
  }

  get #checkpointDueAt(): number {
    const { spec, status } = this.sandbox.ledger;
    if (spec.checkpointSeconds === 0 || status.state !== 'running') return Infinity;
    return Math.max(status.startedAt, status.checkpoint?.takenAt ?? 0) + 1000 * spec.checkpointSeconds;
  }

  get #situation(): string {
    const { state, endAt, placement, checkpoint } = this.sandbox.ledger.status;
    return [state, endAt, placement?.epoch, checkpoint?.snapshotId, this.sandbox.suspicionCount].join();
  }

  #retryLater(error: unknown): void {
    if (CancellationScope.current().consideredCancelled) throw error;
    if (!this.sandbox.entity.isEnding) {
      log.warn('a chore failed and will be tried again', { ...problemOf(error) });
      events.retry('sandboxChore', problemOf(error).type);
    }
    const { endAt } = this.sandbox.ledger.status;
    const now = Date.now();
    const situation = this.#situation;
    const since = this.#backOff?.situation === situation ? this.#backOff.since : now;
    // The sandbox's timeout is a chore too, and must not be late.
    const restMs = Math.min((now - since) / 4, retryMs.max, endAt > now ? endAt - now : Infinity);
    this.#waitUntil = now + retryMs.min;
    const isLong = restMs > retryMs.min && patched('chores-back-off');
    this.#backOff = { situation, since, until: isLong ? now + restMs : 0 };
  }
}
