import type { Lifecycle } from '../lifecycle.js';
import type { Host } from './fleet.js';

export type HostState = 'ready' | 'draining' | 'silent' | 'lost';

/** A host's state is stored nowhere. It follows from its own report and from what the cluster has decided about it. */
export function stateOfHost(host: Host, now: number): HostState {
  if (host.revokedGeneration >= host.generation) return 'lost';
  if (now - host.reportedAt > host.leaseMs) return 'silent';
  return host.draining ? 'draining' : 'ready';
}

/** host/cluster/lease.ts writes the reports, and workflows/fleet/ the decisions. */
export const hostLifecycle = {
  name: 'host',
  states: {
    absent: 'Not in the list of hosts.',
    ready: 'Has reported within its lease, and takes sandboxes.',
    draining: 'Has reported within its lease, and is given no more sandboxes. The mark lasts through silence and loss.',
    silent: 'Has not reported for a lease. Its VMs may still run, so they are started nowhere else.',
    lost: 'Its lease is revoked. Once that has run out its VMs are known to have stopped, and its sandboxes recover elsewhere.',
  },
  transitions: {
    join: { from: ['absent', 'lost'], to: 'ready', when: '`coppice host` starts, and takes a new generation.' },
    joinDraining: { from: ['lost'], to: 'draining', when: 'The same, for a host that is marked as draining.' },
    drain: { from: ['ready'], to: 'draining', when: '`coppice hosts drain`.' },
    undrain: { from: ['draining'], to: 'ready', when: '`coppice hosts undrain`.' },
    fallSilent: { from: ['ready', 'draining'], to: 'silent', when: 'A lease passes with no report.' },
    report: { from: ['silent'], to: 'ready', when: 'It reports again before it is revoked.' },
    reportDraining: { from: ['silent'], to: 'draining', when: 'The same, for a host that is marked as draining.' },
    revoke: {
      from: ['ready', 'draining', 'silent'],
      to: 'lost',
      when: 'It has answered neither through the store nor through Temporal for about a lease, and another host can take its sandboxes. Or `coppice hosts remove`, if it is silent.',
    },
    forget: { from: ['lost'], to: 'absent', when: '`coppice hosts remove`, once its VMs are known to have stopped.' },
  },
} as const satisfies Lifecycle<HostState | 'absent'>;
