import { Gauge } from 'prom-client';
import { ignore, within } from '../domain/async.js';
import { stateOfHost } from '../domain/fleet/states.js';
import { hostViewSchema } from '../domain/http/views.js';
import type { Fleet } from '../storage/catalog/fleet.js';

const fleetWaitMs = 2000;

/** A host that has died reports no metrics of its own. While the store does not answer, there is no series. */
export function observeFleet(fleet: Fleet): void {
  new Gauge({
    name: 'coppice_hosts',
    help: 'Hosts in the fleet',
    labelNames: ['state'],
    async collect() {
      const hosts = await within(fleetWaitMs, 'Reading the fleet', fleet.read()).catch(ignore);
      this.reset();
      if (!hosts) return;
      for (const state of hostViewSchema.shape.state.options) this.set({ state }, 0);
      for (const host of hosts) this.inc({ state: stateOfHost(host, Date.now()) });
    },
  });
}
