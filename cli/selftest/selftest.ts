/** `coppice selftest`. It uses the cluster as any administrator's client does, and only on sandboxes of its own. */
import { deferred, mapLimited } from '../../domain/async.js';
import { checkOf, type Checks } from '../../domain/fleet/checks.js';
import type { HostView, UnreadableHostView } from '../../domain/http/views.js';
import { type Config, isBucket } from '../../domain/process/config.js';
import type { Connection } from '../../client/connection.js';
import { openStore } from '../../storage/stores/open-store.js';
import { checkStore } from '../../storage/stores/store-check.js';
import { counted, withProgress } from '../output.js';
import { checkHost, type Plan, trySandboxes } from './hosts.js';
import { networkCheck } from './network.js';
import { Report } from './report.js';
import { Trials } from './trial.js';

export interface SelfTestOptions {
  readonly site: URL;
  readonly rounds: number;
  readonly concurrency: number;
  readonly expectHosts?: number;
}

/** From here too, since an API that has refused its store is not there to say why. */
async function checkBucket(config: Config, report: Report): Promise<void> {
  if (!isBucket(config)) return;
  report.addCheck('store', 'here', await checkOf(async () => checkStore(await openStore(config))));
}

/** Gives nothing if there is no point in going on. */
async function checkControlPlane(trials: Trials, report: Report, expectHosts = 0): Promise<HostView[] | undefined> {
  let hosts: HostView[] | undefined;
  await report.attempt('fleet', 'api', async () => {
    const { store, temporal } = await trials.call<Checks>('POST', '/coppice/v1/check');
    const reachesStore = report.addCheck('store', 'api', store);
    if (!report.addCheck('Temporal', 'api', temporal) || !reachesStore) throw new Error('No sandbox was tried');
    hosts = await trials.call<HostView[]>('GET', '/coppice/v1/hosts');
    const [unreadable] = await trials.call<UnreadableHostView[]>('GET', '/coppice/v1/hosts/unreadable');
    if (unreadable) throw new Error(`${unreadable.hostId}: ${unreadable.message}`);
    const joined = `${counted(hosts.length, 'host')} joined`;
    if (hosts.length >= Math.max(1, expectHosts)) return joined;
    throw new Error(`Only ${joined}. One that has never reached the store cannot join, and its log says why`);
  });
  return hosts;
}

async function memoryOfBase(trials: Trials): Promise<number> {
  const templates = await trials.list<{ names: string[]; memoryMB: number }>('/v2/templates');
  const base = templates.find(({ names }) => names.includes('base'));
  if (!base) throw new Error('The template `base` is not there yet. The first host builds it');
  return base.memoryMB;
}

async function tryCluster(config: Config, trials: Trials, report: Report, options: SelfTestOptions): Promise<void> {
  await checkBucket(config, report);
  const hosts = await checkControlPlane(trials, report, options.expectHosts);
  if (!hosts?.length) return;
  await report.attempt('sandboxes', 'hosts', async () => {
    const plan: Plan = { ...options, trials, report, memoryMb: await memoryOfBase(trials) };
    const areFit = await mapLimited(hosts, 32, (host) => checkHost(plan, host));
    const fit = hosts.filter((_, at) => areFit[at]);
    if (fit.length === 0) throw new Error('No host could be tried');
    // In a ring, so that each host both sends a sandbox and takes one.
    await mapLimited([...fit.entries()], options.concurrency, ([at, host]) =>
      trySandboxes(plan, host, [...fit.slice(at + 1), ...fit.slice(0, at)]),
    );
    report.failSkipsIfAnyPassed(networkCheck, "Another host's guest does");
    return `tried on ${fit.length} of ${counted(hosts.length, 'host')}`;
  });
}

/** At an interrupt it kills its sandboxes, and gives what it has found so far. A second interrupt ends the program. */
export async function selfTest(config: Config, api: Connection, options: SelfTestOptions): Promise<Report> {
  const report = new Report();
  const trials = new Trials(api, config.timeScale);
  const interrupted = deferred<'interrupted'>();
  for (const signal of ['SIGINT', 'SIGTERM']) process.once(signal, () => interrupted.resolve('interrupted'));
  const progress = (): string => `Testing the cluster: ${counted(report.findings.length, 'check')} done`;
  const end = await withProgress(
    progress,
    Promise.race([tryCluster(config, trials, report, options), interrupted.promise]),
  );
  // A copy, since checks that were cut short go on to fail.
  const final = report.copy();
  if (end === 'interrupted') {
    final.add({ check: 'self-test', where: 'here', result: 'failed', detail: 'It was interrupted' });
  }
  await final.attempt('clean-up', 'hosts', () => trials.killAll().then(() => 'none of its sandboxes is left'));
  return final;
}
