/** What an idle host, a call and a loss cost in fleets of 10, 100 and 1,000 simulated hosts. It counts, and times nothing. */
import * as measures from '../test/support/fleet-costs.js';
import { median, type Row } from './rows.js';
import { scaled, type Simulation, withSimulation } from './simulation.js';

interface CallCost {
  readonly events: number;
  readonly bytes: number;
  readonly storeRequests: number;
  readonly placement: number;
}

interface LossCost {
  readonly leases: number;
  readonly storeRequests: number;
  readonly events: number;
}

const costs = measures as unknown as {
  costOfCreate(fleet: Simulation): Promise<CallCost>;
  costOfFork(fleet: Simulation): Promise<CallCost>;
  costOfStep(fleet: Simulation, outputBytes: number): Promise<CallCost>;
  eventsOfChatTurn(fleet: Simulation): Promise<number>;
  costOfIdleHost(fleet: Simulation): Promise<{ events: number; storeRequests: number; temporalCalls: number }>;
  costOfHostLoss(fleet: Simulation): Promise<LossCost>;
  heartbeatsPerMinute(fleet: Simulation): Promise<number>;
};

/** Leases of 64 s let two cores carry 1,000 hosts. */
const settings = { COPPICE_TIME_SCALE: '8', COPPICE_CHAT_ON_HOSTS: 'true' };

async function measure(fleet: Simulation, hosts: number, isAnEnd: boolean) {
  await fleet.growTo(hosts);
  const calls = {
    create: await costs.costOfCreate(fleet),
    fork: await costs.costOfFork(fleet),
    step: await costs.costOfStep(fleet, 100 << 10),
  };
  await fleet.killAll();
  const idle = await costs.costOfIdleHost(fleet);
  const measured = { hosts, calls, idle, loss: isAnEnd ? await costs.costOfHostLoss(fleet) : undefined };
  console.error(JSON.stringify(measured, (key, value: unknown) => (key === 'victim' ? undefined : value)));
  return measured;
}

export const benchFleet = (): Promise<Row[]> =>
  withSimulation(settings, async (fleet) => {
    const few = await measure(fleet, 10, true);
    const all = [few, await measure(fleet, Math.max(10, scaled(100)), false)];
    const many = await measure(fleet, scaled(1000), true);
    all.push(many);
    const chatEvents = await costs.eventsOfChatTurn(fleet);
    const heartbeats = await costs.heartbeatsPerMinute(fleet);

    const row = (what: string, pick: (size: typeof few) => number | undefined, atMost?: number): Row => ({
      measure: `${what}, at ${all.map(({ hosts }) => hosts).join(', ')} hosts`,
      figures: all.map((size) => Number(pick(size)?.toFixed(2) ?? NaN) || (pick(size) ?? '-')).join(', '),
      target: atMost === undefined ? undefined : { value: pick(many) ?? NaN, atMost },
    });
    const sameness = Object.keys(few.calls).map((name): Row => {
      const costOf = ({ calls }: typeof few): CallCost => calls[name as keyof typeof calls];
      const gapOf = (count: 'events' | 'storeRequests'): number => Math.abs(costOf(many)[count] - costOf(few)[count]);
      return {
        measure: `One ${name}: the difference in events and store requests between the smallest fleet and the largest`,
        figures: all
          .map((size) => `${costOf(size).events} events and ${costOf(size).storeRequests} requests`)
          .join('; '),
        target: { value: gapOf('events') + gapOf('storeRequests'), atMost: 0 },
      };
    });
    return [
      row('Events of an idle host in a lease', ({ idle }) => idle.events, 0),
      row("Store requests of an idle host in a lease, with the survey's", ({ idle }) => idle.storeRequests, 16),
      row('Calls to Temporal of an idle host in a lease', ({ idle }) => idle.temporalCalls),
      ...sameness,
      row("Store requests for a create's placement", ({ calls }) => calls.create.placement, 1),
      row('Events of a step through the API', ({ calls }) => calls.step.events, 14),
      row('Bytes of history of that step, with 100 KiB of output', ({ calls }) => calls.step.bytes, 4096),
      {
        measure: 'Events of a chat turn between checkpoints',
        figures: 'on the host',
        target: { value: chatEvents, atMost: 0 },
      },
      {
        measure: 'Heartbeats of a step of just over a minute',
        figures: 'of 20 steps',
        target: { value: heartbeats, atMost: 2 },
      },
      row("Events of a host's loss", ({ loss }) => loss?.events),
      row("Store requests for a host's loss", ({ loss }) => loss?.storeRequests, 1.25 * (few.loss?.storeRequests ?? 0)),
      row("Leases from a host's death until its sandbox runs again", ({ loss }) => loss?.leases, 1.25),
    ];
  });

/** With the default lease of 8 s, of which the fixed delays are a larger part. */
export const benchTakeover = (rounds: number): Promise<Row[]> =>
  withSimulation({}, async (fleet) => {
    const leases: number[] = [];
    while (leases.length < rounds) {
      await fleet.growTo(10);
      leases.push((await costs.costOfHostLoss(fleet)).leases);
    }
    return [
      {
        measure: "Leases from a host's death, just after a report, until its sandbox runs again: the longest",
        figures: `median ${median(leases).toFixed(2)} of ${rounds}`,
        target: { value: Math.max(...leases), atMost: 1.25 },
        samples: { leases },
      },
    ];
  });
