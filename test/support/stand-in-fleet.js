import { randomUUID } from 'node:crypto';
import { Client as TemporalClient, Connection } from '@temporalio/client';
import { Keys } from '../../dist/domain/keys.js';
import { targetOfName } from '../../dist/storage/catalog/templates.js';
import { ControlPlane } from './control-plane.js';
import { freePorts } from './local.js';
import { StandInHost, standInMachine } from './stand-in-host.js';
import { until } from './wait.js';

/** A real control plane whose hosts are stand-ins, for what needs hundreds of calls or hosts that fail on cue. */
export class StandInFleet extends ControlPlane {
  hosts = [];

  async open(address, variables) {
    await super.open(address, variables);
    const { COPPICE_TEMPORAL_ADDRESS, COPPICE_TEMPORAL_NAMESPACE: namespace, COPPICE_SECRET } = this.settings;
    const connection = await Connection.connect({ address: COPPICE_TEMPORAL_ADDRESS });
    this.temporal = new TemporalClient({ connection, namespace });
    await this.catalog.templates.addBuild(targetOfName('base'), {
      buildId: randomUUID(),
      snapshot: { snapshotId: 'base', hostId: 'builder', takenAt: 1 },
      machine: standInMachine,
      defaults: { user: 'user', workdir: '', environment: new Keys(COPPICE_SECRET).seal({}) },
    });
  }

  /** With the id of a host that was stopped, this is that host's restart. */
  async addHost(hostId, options) {
    const host = new StandInHost(this, hostId, options);
    this.hosts.push(host);
    await host.start();
    const watch = this.temporal.workflow.getHandle(`host-${hostId}-${host.lease.generation}`);
    await until('it is watched', () => watch.describe());
    return host;
  }

  async forgetHosts() {
    await Promise.all(this.hosts.map((host) => host.stop()));
    for (const { hostId, lease } of this.hosts.splice(0)) {
      const watch = this.temporal.workflow.getHandle(`host-${hostId}-${lease.generation}`);
      await watch.terminate().catch(() => {});
      await this.catalog.fleet.reports.delete(hostId);
      await this.catalog.fleet.roots.delete(hostId);
    }
  }

  tryCreate(body, headers) {
    return this.request('POST', '/v2/sandboxes', { templateID: 'base', timeout: 3600, ...body }, headers);
  }

  /** Returns the id. The control worker's list of hosts can be a second old. */
  createOne(body) {
    return until('a create succeeds', async () => (await this.tryCreate(body)).body.sandboxID);
  }

  async sandboxWorkflows(query = '') {
    const ids = [];
    for await (const { workflowId } of this.temporal.workflow.list({ query: `WorkflowType = 'sandbox' ${query}` })) {
      ids.push(workflowId.replace('sandbox-', ''));
    }
    return ids.sort();
  }

  openSandboxWorkflows() {
    return this.sandboxWorkflows("AND ExecutionStatus = 'Running'");
  }

  /** Returns a way to read the new process's metrics. */
  async restartWorker(variables) {
    await this.children.worker.kill();
    const usual = this.settings;
    const port = await freePorts();
    this.settings = { ...usual, ...variables, COPPICE_MONITOR_PORT: String(port) };
    this.start('worker');
    this.settings = usual;
    await this.children.worker.awaitOutput(/"polling"/);
    return async () => (await fetch(`http://127.0.0.1:${port}/metrics`)).text();
  }

  async destroy() {
    await Promise.all(this.hosts.map((host) => host.stop()));
    await super.destroy();
    await this.temporal?.connection.close();
  }
}
