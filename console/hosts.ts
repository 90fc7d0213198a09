import type { HostView, UnreadableHostView } from '../domain/http/views.js';
import { type Child, facts, gauge, h, type Page, showIfChanged, table } from './dom.js';
import { get } from './server.js';
import { stateBadge, when } from './wording.js';

const headings = ['Host', 'State', 'Sandboxes', 'Memory', 'Room', 'Cache', 'Not durable', 'Platform'];

const isHeard = ({ state }: HostView): boolean => state === 'ready' || state === 'draining';

function rowOf(host: HostView): Child[] {
  const { hostId, state, reportedAt, sandboxes, memory, cache, snapshotsNotDurable, platform } = host;
  return [
    hostId,
    h('span', {}, stateBadge(state), ...(isHeard(host) ? [] : [' last heard ', when(reportedAt)])),
    sandboxes,
    gauge(memory.usedMb, memory.capacityMb, ' MiB'),
    state === 'ready' ? `${memory.roomMb.toLocaleString('en')} MiB` : '–',
    gauge(cache.usedMb, cache.limitMb, ' MiB'),
    snapshotsNotDurable,
    `${platform.driver} ${platform.vmmVersion} (${platform.cpu})`,
  ];
}

const legend = (hosts: readonly HostView[]) =>
  h(
    'div',
    { class: 'quiet legend' },
    facts([
      [
        'Room',
        'The memory that the host can still promise to new sandboxes. It may exceed its own, since guests share much of theirs.',
      ],
      [
        'Not durable',
        'Snapshots that only this host has, since they have yet to reach the store. They are lost if it is.',
      ],
      ['Silent, lost', !hosts.every(isHeard) && 'The figures of such a host are from its last report.'],
    ]),
  );

export function hostsPage(): Page {
  const element = h('div');
  return {
    element,
    title: 'Hosts',
    async refresh() {
      const [hosts, unreadable] = await Promise.all([
        get<HostView[]>('/hosts'),
        get<UnreadableHostView[]>('/hosts/unreadable'),
      ]);
      const withoutTimes = hosts.map((host) => ({ ...host, reportedAt: '' }));
      showIfChanged(element, [withoutTimes, unreadable], () => [
        h('h1', {}, 'Hosts'),
        ...unreadable.map(({ hostId, message }) => h('p', { class: 'note' }, `${hostId}: ${message}`)),
        table('Hosts', headings, hosts.map(rowOf), 'No host has joined.'),
        hosts.length > 0 && legend(hosts),
      ]);
    },
  };
}
