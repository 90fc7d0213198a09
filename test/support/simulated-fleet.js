import { join } from 'node:path';
import { NativeConnection } from '@temporalio/worker';
import { register } from 'prom-client';
import { mapLimited } from '../../dist/domain/async.js';
import { leaseMsOf, readConfig } from '../../dist/domain/process/config.js';
import { hostWorkflowId } from '../../dist/domain/temporal/names.js';
import { freePorts } from './local.js';
import { SimulatedHost } from './simulated-host.js';
import { StandInFleet } from './stand-in-fleet.js';
import { sleep, until } from './wait.js';

const processNames = ['worker', 'api', 'replica'];

/** The sum of a metric's series whose labels match. */
export function sumOf(text, name, labels = /./) {
  const lines = text.split('\n').filter((line) => line.startsWith(`${name}{`) && labels.test(line));
  return lines.reduce((sum, line) => sum + Number(line.split(' ').at(-1)), 0);
}

/** A real control plane with any number of simulated hosts in this process, and ways to count what they all ask for. */
export class SimulatedFleet extends StandInFleet {
  /** The snapshots that are in the store. */
  uploaded = new Set();
  reconciles = true;

  /** With `COPPICE_STORE: 'folder'` the store is one, which takes far less of this machine. */
  async open(address, { COPPICE_STORE, ...variables }) {
    this.monitorPort = await freePorts(4);
    this.temporalFlags = ['--metrics-port', this.monitorPort + 3];
    // Temporal takes most of the processors' time, and much of that in Go's collector.
    this.ownSettings.temporal = { GOGC: '600' };
    for (const [at, name] of processNames.entries()) {
      this.ownSettings[name] = {
        COPPICE_MONITOR_PORT: String(this.monitorPort + at),
        COPPICE_LOG_LEVEL: 'info',
        ...this.ownSettings[name],
      };
    }
    await super.open(address, { ...variables, ...(COPPICE_STORE && { COPPICE_STORE: join(this.folder, 'store') }) });
    const config = readConfig(this.settings);
    Object.assign(this, { leaseMs: leaseMsOf(config), timeScale: config.timeScale });
    this.sharedConnection = await NativeConnection.connect({ address: config.temporalAddress });
  }

  get liveHosts() {
    return this.hosts.filter((host) => host.worker.getState() === 'RUNNING');
  }

  watchOf({ hostId, lease }) {
    return this.temporal.workflow.getHandle(hostWorkflowId(hostId, lease.generation));
  }

  /** With the id of a host that was stopped, this is the restart of that host's worker. */
  async addHost(hostId, options, sandboxes = new Set()) {
    const host = Object.assign(new SimulatedHost(this, hostId, options), { sandboxes });
    await host.start();
    this.hosts.push(host);
    await until('it is watched', () => this.watchOf(host).describe());
    return host;
  }

  /** Returns once that many are alive and listed. */
  async growTo(count) {
    const first = this.hosts.length;
    const numbers = Array.from({ length: count - this.liveHosts.length }, (_, at) => first + at);
    await mapLimited(numbers, 4, (number) => this.addHost(`host-${number}`));
    const isReady = ({ state }) => state === 'ready';
    await until(
      'all are listed',
      async () => (await this.call('GET', '/coppice/v1/hosts')).filter(isReady).length === count,
    );
  }

  async metricsOf(name) {
    const port = this.monitorPort + [...processNames, 'temporal'].indexOf(name);
    return (await fetch(`http://127.0.0.1:${port}/metrics`)).text();
  }

  /** So far, by these processes. `hosts` stands for this one. */
  async storeRequests(labels, names = [...processNames, 'hosts']) {
    const texts = await Promise.all(
      names.map((name) => (name === 'hosts' ? register.metrics() : this.metricsOf(name))),
    );
    return sumOf(texts.join('\n'), 'coppice_store_requests_total', labels);
  }

  /** So far, as Temporal's frontend counts them. It publishes that once a second. */
  async temporalCalls(operations = /\w+/) {
    await sleep(1200);
    const labels = new RegExp(`operation="(${operations.source})".*service_name="frontend"`);
    return sumOf(await this.metricsOf('temporal'), 'service_requests', labels);
  }

  /** Of the present runs of these workflows together. */
  async historyOf(workflowIds) {
    const described = await mapLimited(workflowIds, 8, (id) => this.temporal.workflow.getHandle(id).describe());
    return {
      events: described.reduce((sum, { historyLength }) => sum + historyLength, 0),
      bytes: described.reduce((sum, { historySize }) => sum + historySize, 0),
    };
  }

  /** Gives their history once it has stopped growing. */
  async settledHistoryOf(workflowIds, quietMs = 200) {
    let last = await this.historyOf(workflowIds);
    return until(
      'their histories are at rest',
      async () => {
        await sleep(quietMs);
        const { events } = last;
        last = await this.historyOf(workflowIds);
        return last.events === events && last;
      },
      20 * quietMs + 60_000,
    );
  }

  /** The survey's, and the live hosts' watches. */
  get standingWorkflowIds() {
    return ['fleet-survey', ...this.liveHosts.map((host) => this.watchOf(host).workflowId)];
  }
}
