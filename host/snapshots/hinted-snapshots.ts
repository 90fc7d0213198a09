import { randomId } from '../../domain/keys.js';
import type { Logger } from '../../domain/process/log.js';
import type { CaptureCall, Placed } from '../../domain/sandbox/host-calls.js';
import type { StorageClient } from '../../storage/daemon/client.js';
import { type Pin, sandboxPin } from '../../storage/daemon/protocol.js';
import type { Sandboxes } from '../sandboxes/sandboxes.js';

const pinPrefix = 'hinted-';

export const hintedPin = (sandboxId: string): string => pinPrefix + sandboxId;
export const isHintedPin = (name: string): boolean => name.startsWith(pinPrefix);

/** A snapshot never changes, so each hint makes a new id, which only begins with the name of its fork. */
const idPrefixOf = ([firstChildId = '']: readonly string[]): string => `${firstChildId}h`;

/** The capture for a fork's hint. To the source it is a checkpoint, and to the source's workflow it is nothing. */
export const hintedCall = ({ sandboxId, placement }: Placed, childIds: readonly string[]): CaptureCall => ({
  sandboxId,
  placement,
  operationId: idPrefixOf(childIds) + randomId(),
  sequence: 0,
  source: 'runs on',
  childIds: [],
  named: false,
  isHinted: true,
});

export interface HintedSnapshotsParts {
  readonly sandboxes: Sandboxes;
  readonly storage: StorageClient;
  readonly log: Logger;
  readonly hintLastsMs: number;
}

/** Snapshots that were taken on a fork's hint, one for a sandbox at most. None is uploaded unless a fork adopts it. */
export class HintedSnapshots {
  /** By sandbox id. */
  readonly #expiries = new Map<string, NodeJS.Timeout>();

  constructor(private readonly parts: HintedSnapshotsParts) {
    parts.sandboxes.on('pinned', this.#expireSoon.bind(this));
  }

  /** For those that an earlier worker left. */
  async start(): Promise<void> {
    for (const name of Object.keys((await this.parts.storage.call('status')).pins)) this.#expireSoon(name);
  }

  #expireSoon(name: string): void {
    if (!isHintedPin(name)) return;
    const { sandboxes, log, hintLastsMs } = this.parts;
    const sandboxId = name.slice(pinPrefix.length);
    const expire = (): void => {
      sandboxes.mutex
        .run(sandboxId, () => this.drop(sandboxId))
        .catch((err: unknown) => log.warn({ err, sandboxId }, 'cannot drop the snapshot of a hint'));
    };
    clearTimeout(this.#expiries.get(sandboxId));
    this.#expiries.set(sandboxId, setTimeout(expire, hintLastsMs).unref());
  }

  /** The caller must hold the sandbox's mutex. */
  drop(sandboxId: string): Promise<void> {
    clearTimeout(this.#expiries.get(sandboxId));
    this.#expiries.delete(sandboxId);
    return this.parts.storage.call('unpin', hintedPin(sandboxId));
  }

  /**
   * The snapshot of this very fork's hint, which was therefore taken after the call was made. It will not do if the
   * sandbox has since been restored, or has a newer checkpoint. The caller must hold the sandbox's mutex.
   */
  async findFor({ sandboxId, placement, childIds }: CaptureCall): Promise<Pin | undefined> {
    if (childIds.length === 0 || !this.#expiries.has(sandboxId)) return undefined;
    const { storage } = this.parts;
    const [hinted, checkpoint] = await Promise.all([
      storage.call('findPin', hintedPin(sandboxId)),
      storage.call('findPin', sandboxPin(sandboxId)),
    ]);
    if (!hinted?.snapshotId.startsWith(idPrefixOf(childIds))) return undefined;
    return hinted.owner?.epoch === placement.epoch && hinted.takenAt > (checkpoint?.takenAt ?? 0) ? hinted : undefined;
  }
}
