import { setTimeout as sleep } from 'node:timers/promises';
import { ignore } from '../domain/async.js';
import type { Host } from '../domain/fleet/fleet.js';
import { hostsForSandbox, mayTake, type PlacementQuery, RecentPicks } from '../domain/fleet/placement.js';
import { randomId } from '../domain/keys.js';
import { type Hint, hintPath, type StartHint } from '../domain/sandbox/hints.js';
import {
  childIdsOf,
  type ForkRequest,
  type HintedHost,
  type SandboxInput,
  type SandboxRecord,
} from '../domain/sandbox/sandbox.js';
import type { Fleet } from '../storage/catalog/fleet.js';
import { forkIdOn } from './births.js';
import type { HostClient } from './host-client.js';
import type { RecentRecords } from './lists/recent-records.js';
import type { SandboxWorkflows } from './temporal/sandbox-workflows.js';

const describeWaitMs = 1000;
/** After a start, the list of hosts is kept fresh for the next, which then waits for no read of the store. */
const fleetWatch = { everyMs: 1000, forMs: 30_000 };

/** Sends hints (domain/sandbox/hints.ts). Nothing here fails, or waits for a host. */
export class HintSender {
  readonly #picks = new RecentPicks();
  #lastStartAt = -Infinity;
  #isWatchingFleet = false;

  constructor(
    private readonly hosts: HostClient,
    private readonly fleet: Fleet,
    private readonly workflows: SandboxWorkflows,
    private readonly recent: RecentRecords,
  ) {}

  beforeCreate({ spec: { sandboxId, machine, origin }, egress }: SandboxInput): HintedHost | undefined {
    const hint = { kind: 'start', sandboxId, snapshotId: origin.snapshotId, machine, egress } as const;
    return this.#hintStart(hint, { machine, snapshot: origin, stayHome: false });
  }

  /** If this replica has not seen the sandbox, the hint follows a read that goes on beside the call. */
  beforeResume(sandboxId: string): HintedHost | undefined {
    const known = this.recent.find(sandboxId);
    if (known) return this.#hintResume(known);
    void this.#read(sandboxId).then((record) => record && this.#hintResume(record));
    return undefined;
  }

  /** Chooses the fork's id, which names the host that the source was last seen on. */
  async beforeFork(sandboxId: string, count: number): Promise<Pick<ForkRequest, 'operationId' | 'answersEarlyOn'>> {
    const hostId = (this.recent.find(sandboxId) ?? (await this.#read(sandboxId)))?.status.placement?.hostId;
    if (hostId === undefined || !(await this.#takesHints(hostId))) return { operationId: randomId() };
    const operationId = forkIdOn(hostId);
    this.#send(hostId, { kind: 'fork', sandboxId, childIds: childIdsOf(operationId, count) });
    return { operationId, answersEarlyOn: hostId };
  }

  async #takesHints(hostId: string): Promise<boolean> {
    const isIn = (hosts: readonly Host[]): boolean => hosts.some((host) => host.hostId === hostId && host.takesHints);
    return isIn(this.fleet.lastKnown().hosts) || isIn(await this.fleet.recent().catch(() => []));
  }

  async #read(sandboxId: string): Promise<SandboxRecord | undefined> {
    return (await this.workflows.describe(sandboxId, describeWaitMs).catch(ignore))?.record;
  }

  #hintResume({ spec: { sandboxId, machine }, status }: SandboxRecord): HintedHost | undefined {
    const { state, checkpoint, pause, egress } = status;
    if (state !== 'paused' || !checkpoint || pause?.diskOnly) return undefined;
    const hint = { kind: 'start', sandboxId, snapshotId: checkpoint.snapshotId, machine, egress } as const;
    return this.#hintStart(hint, { machine, snapshot: checkpoint, stayHome: true });
  }

  /** Chooses as a workflow would, but from the list of hosts that is at hand. */
  #hintStart(hint: StartHint, query: PlacementQuery): HintedHost | undefined {
    const { hosts, readAt } = this.fleet.lastKnown();
    void this.#watchFleet();
    if (!hosts.some((host) => mayTake(host, hint.machine, readAt))) return undefined;
    const [best] = hostsForSandbox(this.#picks.addedTo(hosts), query, readAt, Math.random);
    if (!best || best.memory.roomMb < hint.machine.memoryMb) return undefined;
    this.#picks.add(best.hostId, Date.now());
    this.#send(best.hostId, hint);
    return { hostId: best.hostId, generation: best.generation, readAt };
  }

  #send(hostId: string, hint: Hint): void {
    this.hosts.tell(hostId, hintPath, hint).catch(ignore);
  }

  async #watchFleet(): Promise<void> {
    this.#lastStartAt = performance.now();
    if (this.#isWatchingFleet) return;
    this.#isWatchingFleet = true;
    while (performance.now() - this.#lastStartAt < fleetWatch.forMs) {
      const rest = sleep(fleetWatch.everyMs, undefined, { ref: false });
      await this.fleet.recent(fleetWatch.everyMs / 4).catch(ignore);
      await rest;
    }
    this.#isWatchingFleet = false;
  }
}
