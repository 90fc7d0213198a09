/** The survey of the fleet. It keeps the digest, and wakes the watch of a host when there is something to look at. */
import { setTimeout as sleep } from 'node:timers/promises';
import { Context } from '@temporalio/activity';
import { mapLimited } from '../domain/async.js';
import { problemOf } from '../domain/errors.js';
import type { Host, Silence } from '../domain/fleet/fleet.js';
import { retries } from '../domain/process/metrics.js';
import type { HostLease } from '../domain/sandbox/sandbox.js';
import { hostWorkflowId } from '../domain/temporal/names.js';
import { FleetSurveyor } from '../storage/catalog/fleet-surveyor.js';
import type { Fleet, FleetView } from '../storage/catalog/fleet.js';

export interface Watches {
  /** Does nothing if it has no open watch. */
  wake(lease: HostLease): Promise<void>;
  /** Starts its watch if it never had one. */
  tellOfSilence(lease: HostLease & { readonly leaseMs: number }, silence: Silence): Promise<void>;
  /** May lag. */
  open(): Promise<(HostLease & { readonly leaseMs: number })[]>;
}

/** A loss is noticed up to one look late. A lone host has nowhere to be taken over by. */
const looksPerLease = { usual: 16, alone: 4 };
const looksPerDigest = 2;
const complainEveryMs = 30_000;
/** A report that was damaged before the first look at it does not say which watch is its host's. */
const auditEveryMs = { usual: 300_000, withDamage: 10_000 };
/** In leases. A watch needs to hear of a silence only once, unless two surveyors have confused it. */
const remindAfter = 4;

const watchIdOf = ({ hostId, generation }: HostLease): string => hostWorkflowId(hostId, generation);

/** Decides which watches to wake. Whatever fails is tried again at the next look. */
class Waker {
  /** By watch, what its host last said of itself. */
  #known: Map<string, Host> | undefined;
  readonly #toWake = new Map<string, HostLease>();
  readonly #told = new Map<string, { readonly beat: number; readonly at: number }>();
  #auditedAt = -Infinity;

  constructor(
    private readonly surveyor: FleetSurveyor,
    private readonly watches: Watches,
  ) {}

  async tellOfSilences(hosts: readonly Host[]): Promise<void> {
    await mapLimited(hosts, 16, async (host) => {
      const { hostId, generation, leaseMs, lostGeneration } = host;
      const silence = lostGeneration < generation ? this.surveyor.silenceOf(hostId, leaseMs / 2) : undefined;
      if (!silence) {
        this.#told.delete(hostId);
        return;
      }
      const told = this.#told.get(hostId);
      if (told?.beat === silence.beat && performance.now() - told.at < remindAfter * leaseMs) return;
      await this.watches.tellOfSilence({ hostId, generation, leaseMs }, silence);
      this.#told.set(hostId, { beat: silence.beat, at: performance.now() });
    });
  }

  /** Of a new generation, another lease, and a report that has gone or cannot be read. */
  async tellOfChanges({ hosts, unreadable }: FleetView): Promise<void> {
    const present = new Map(hosts.map((host) => [watchIdOf(host), host]));
    const known = this.#known ?? present;
    for (const [id, host] of [...known, ...present]) {
      if (known.get(id)?.leaseMs !== present.get(id)?.leaseMs) this.#toWake.set(id, host);
    }
    this.#known = present;
    // For what changed while nobody surveyed.
    if (performance.now() - this.#auditedAt > auditEveryMs[unreadable.size > 0 ? 'withDamage' : 'usual']) {
      for (const watch of await this.watches.open()) {
        const id = watchIdOf(watch);
        if ((present.get(id)?.leaseMs ?? Infinity) > watch.leaseMs) this.#toWake.set(id, watch);
      }
      this.#auditedAt = performance.now();
    }
    await mapLimited([...this.#toWake], 16, async ([id, lease]) => {
      await this.watches.wake(lease);
      this.#toWake.delete(id);
    });
  }
}

/** Runs until it is cancelled. `usualLeaseMs` sets its pace while there is no host. */
export async function surveyFleet(fleet: Fleet, watches: Watches, usualLeaseMs: number): Promise<never> {
  const { cancellationSignal: signal, log } = Context.current();
  const surveyor = new FleetSurveyor(fleet);
  const waker = new Waker(surveyor, watches);
  let complainedAt = -Infinity;
  const complain = (error: unknown): undefined => {
    retries.inc({ work: 'surveyFleet', cause: problemOf(error).type });
    if (performance.now() - complainedAt < complainEveryMs) return;
    complainedAt = performance.now();
    log.warn('cannot survey the fleet', { ...problemOf(error) });
  };
  // Neither the store nor Temporal, when slow, holds up the looks or the other.
  const busy = new Set<string>();
  const beside = (name: string, work: () => Promise<void>): void => {
    if (busy.has(name)) return;
    busy.add(name);
    void work()
      .catch(complain)
      .finally(() => busy.delete(name));
  };

  let gapMs = usualLeaseMs / looksPerLease.alone;
  for (let looks = 0; ; looks++) {
    const startedAt = performance.now();
    const isWhole = looks % looksPerDigest === 0;
    const view = await surveyor.look(isWhole).catch(complain);
    if (view) {
      const live = view.hosts.filter(({ generation, lostGeneration }) => lostGeneration < generation);
      const leaseMs = Math.min(usualLeaseMs, ...live.map((host) => host.leaseMs));
      gapMs = leaseMs / looksPerLease[live.length > 1 ? 'usual' : 'alone'];
      beside('silences', () => waker.tellOfSilences(view.hosts));
      beside('changes', () => waker.tellOfChanges(view));
      if (isWhole) beside('digest', () => surveyor.publish(view, 2 * usualLeaseMs));
    }
    await sleep(Math.max(0, startedAt + gapMs - performance.now()), undefined, { signal });
  }
}
