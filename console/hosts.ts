import type { HostView } from '../domain/http/views.js';
import { gauge, h, type Page, showIfChanged, table } from './dom.js';
import { get } from './server.js';

const rowOf = ({ hostId, state, sandboxes, memory, cache, snapshotsNotDurable, platform }: HostView) => [
  hostId,
  state,
  sandboxes,
  gauge(memory.usedMb, memory.capacityMb, ' MiB'),
  `${memory.roomMb} MiB`,
  gauge(cache.usedMb, cache.limitMb, ' MiB'),
  snapshotsNotDurable,
  `${platform.driver} ${platform.vmmVersion} (${platform.cpu})`,
];

export function hostsPage(): Page {
  const element = h('div');
  const headings = ['Host', 'State', 'Sandboxes', 'Memory', 'Room', 'Cache', 'Not durable', 'Platform'];
  return {
    element,
    async refresh() {
      const hosts = await get<HostView[]>('/hosts');
      const withoutTimes = hosts.map((host) => ({ ...host, reportedAt: '' }));
      showIfChanged(element, withoutTimes, () => [
        h('h1', {}, 'Hosts'),
        table(headings, hosts.map(rowOf), 'No host has joined.'),
      ]);
    },
  };
}
