import assert from 'node:assert/strict';
import { test } from 'node:test';
import { cgroupMoves } from '../../dist/cli/doctor.js';

const others = 'sysfs /sys sysfs rw,nosuid,nodev,noexec,relatime 0 0\n/dev/sda1 /favordynmods ext4 rw 0 0\n';
const v2 = (more = '') =>
  `${others}cgroup2 /sys/fs/cgroup cgroup2 rw,nosuid,nodev,noexec,relatime,nsdelegate${more},memory_recursiveprot 0 0\n`;
const hybrid = (more = '') => `${others}tmpfs /sys/fs/cgroup tmpfs ro,mode=755 0 0
cgroup2 /sys/fs/cgroup/unified cgroup2 rw,relatime,nsdelegate 0 0
cgroup /sys/fs/cgroup/cpu,cpuacct cgroup rw,relatime,cpu,cpuacct${more} 0 0
cgroup /sys/fs/cgroup/memory cgroup rw,relatime,memory${more} 0 0
`;

test('doctor advises favordynmods where it is off and would help, in the way that the hierarchy takes it', () => {
  const remount = /^note .*`mount -o remount,favordynmods \/sys\/fs\/cgroup`$/;
  for (const [mounts, release, usesKvm, expected] of [
    [v2(), '6.1.0-37-amd64', true, remount],
    [v2(), '10.0.1', false, remount],
    [`${v2()}none /run/old cgroup rw,name=systemd 0 0\n`, '6.8.0', true, remount],
    [v2(',favordynmods'), '6.1.0-37-amd64', true, /^ok /],
    [v2(), '5.15.0-140-generic', true, /^ok /],
    [hybrid(), '6.12.32', true, /^note .*`cgroup_favordynmods=true`$/],
    [hybrid(), '6.12.32', false, /^ok /],
    [hybrid(',favordynmods'), '6.12.32', true, /^ok /],
    [others, '6.1.0', true, /^note no cgroups/],
  ]) {
    assert.match(cgroupMoves(mounts, release, usesKvm).join(' '), expected, `${release}\n${mounts}`);
  }
});
