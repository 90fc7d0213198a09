/** What is tried on each host. */
import { canRestore, describePlatform } from '../../domain/fleet/machine.js';
import type { Checks } from '../../domain/fleet/checks.js';
import { ignore } from '../../domain/async.js';
import { messageOf } from '../../domain/errors.js';
import type { HostView } from '../../domain/http/views.js';
import { BusyGuest } from './busy-guest.js';
import { networkCheck, tryNetworkRules } from './network.js';
import { type Latency, type Report, Skipped } from './report.js';
import type { Trial, Trials } from './trial.js';

const targetsMs = { resume: 50, fork: 100 };
/** A source, its child, and one that moves in. */
const sandboxesAtOnce = 3;
/** Of `base`'s memory: by default 160 MiB, which is more than a fork copies in place. */
const busyShare = 5 / 16;
const maxBusyMb = 256;

export interface Plan {
  readonly trials: Trials;
  readonly report: Report;
  readonly site: URL;
  readonly rounds: number;
  /** Of `base`. */
  readonly memoryMb: number;
}

async function timed<Value>(work: Promise<Value>): Promise<{ value: Value; ms: number }> {
  const startedAt = performance.now();
  return { value: await work, ms: Math.round(performance.now() - startedAt) };
}

/** Returns whether sandboxes may be tried there. */
export async function checkHost({ trials, report, memoryMb }: Plan, host: HostView): Promise<boolean> {
  const { hostId, state } = host;
  const add = (result: 'failed' | 'skipped', detail: string): false => {
    report.add({ check: 'host', where: hostId, result, detail });
    return false;
  };
  let checks: Checks;
  try {
    checks = await trials.call<Checks>('POST', `/coppice/v1/hosts/${hostId}/check`);
  } catch (error) {
    const hint = state === 'lost' ? `. If it is gone for good, run \`coppice hosts remove ${hostId}\`` : '';
    return add('failed', `It is ${state}. ${messageOf(error)}${hint}`);
  }
  const reachesStore = report.addCheck('store', hostId, checks.store);
  if (!report.addCheck('Temporal', hostId, checks.temporal) || !reachesStore) return false;
  if (state === 'draining') return add('skipped', 'It is draining');
  if (state !== 'ready') return add('failed', `It answers, but is ${state}: its last report is of ${host.reportedAt}`);
  if (host.memory.roomMb >= sandboxesAtOnce * memoryMb) return true;
  return add('skipped', `It has no room for ${sandboxesAtOnce} more sandboxes`);
}

/** Of an idle sandbox, as its caller sees them. A first round is left out, since it finds nothing warm. */
async function measure({ rounds, report }: Plan, trial: Trial, hostId: string): Promise<string> {
  const times = { resume: [] as number[], fork: [] as number[] };
  for (let round = 0; round <= rounds; round++) {
    await trial.call('POST', 'pause?wait=local');
    times.resume.push((await timed(trial.resume())).ms);
    const { value: child, ms } = await timed(trial.fork());
    times.fork.push(ms);
    await child.kill();
  }
  await trial.requireOn(hostId);
  for (const call of Object.keys(times) as Latency['call'][]) {
    const sorted = times[call].slice(1).sort((a, b) => a - b);
    const medianMs = sorted[Math.floor(sorted.length / 2)] ?? NaN;
    const targetMs = targetsMs[call];
    const slowestMs = Math.max(...sorted);
    report.latencies.push({ call, hostId, medianMs, slowestMs, targetMs, isMet: medianMs <= targetMs });
  }
  return `${rounds + 1} times each`;
}

/** Returns how long the fork took. */
async function forkAndVerify(source: BusyGuest, hostId: string): Promise<number> {
  const { value: trial, ms } = await timed(source.trial.fork());
  const child = source.copyIn(trial);
  await child.verify('child');
  // Each has by now written pages that the other must not see.
  await source.verify();
  await child.verify();
  await Promise.all([trial.requireOn(hostId), source.trial.requireOn(hostId)]);
  await trial.kill();
  return ms;
}

async function move(guest: BusyGuest, from: HostView, others: readonly HostView[]): Promise<string> {
  const to = others.find(({ platform }) => canRestore(platform, from.platform));
  if (!to) throw new Skipped(`No other host can take a sandbox of ${describePlatform(from.platform)}`);
  const { ms } = await timed(guest.trial.moveTo(to.hostId));
  await guest.verify();
  await guest.trial.requireOn(to.hostId);
  return `to ${to.hostId} in ${ms} ms; its process runs on, and its memory is right`;
}

/** Its sandbox ends by moving to the first of `others` that can restore it. */
export async function trySandboxes(plan: Plan, host: HostView, others: readonly HostView[]): Promise<void> {
  const { trials, report, site } = plan;
  const { hostId } = host;
  const made: { trial?: Trial; guest?: BusyGuest } = {};
  const isRunning = await report.attempt('create', hostId, async () => {
    made.trial = await trials.create(hostId);
    await made.trial.requireOn(hostId);
    return `${describePlatform(host.platform)}; the guest runs ${await made.trial.run('uname -sr')}`;
  });
  const { trial } = made;
  if (trial && isRunning) {
    await report.attempt('pause, resume, fork', hostId, () => measure(plan, trial, hostId));
    await report.attempt(networkCheck, hostId, () => tryNetworkRules(trial, site, new URL(host.url), trials.timeScale));
    await report.attempt('fork a busy guest', hostId, async () => {
      const busyMb = Math.min(maxBusyMb, Math.floor(plan.memoryMb * busyShare));
      made.guest = await BusyGuest.start(trial, busyMb);
      // All is dirty at the first, so the source moves to a new VMM. At the second little is, and it runs on in place.
      const times = [await forkAndVerify(made.guest, hostId), await forkAndVerify(made.guest, hostId)];
      return `in ${times.join(' and ')} ms; all ${busyMb} MiB that it keeps rewriting are right, in source and child`;
    });
  }
  const { guest } = made;
  if (guest) await report.attempt('move', hostId, () => move(guest, host, others));
  // What fails here is tried again at the end.
  await trial?.kill().catch(ignore);
}
