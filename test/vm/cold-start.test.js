/** Real guests on hosts that have none of their pages. */
import assert from 'node:assert/strict';
import { rmSync } from 'node:fs';
import { after, before, test } from 'node:test';
import { defaultPath } from '../../dist/host/guest/conventions.js';
import { indexBytes } from '../../dist/storage/remote/pack.js';
import { readRoot } from '../../dist/storage/remote/manifest.js';
import { FolderStore } from '../../dist/storage/stores/folder-store.js';
import { BareDisks } from '../support/bare-disks.js';
import { run } from '../support/bare-host.js';
import { scratchFolder } from '../support/processes.js';

const folder = scratchFolder();
const store = new FolderStore(folder);
let home;
let template;
let snapshot;
let digest;

before(async () => {
  home = await BareDisks.start(store);
  template = await home.host.boot({ cpuCount: 1, memoryMb: 256 });
  await home.publisher.publish(template.snapshotId);
  const vm = await home.host.restore(template);
  digest = await run(vm, 'head -c 8M /dev/urandom | tee /dev/shm/noise | md5sum');
  snapshot = await home.host.capture(vm);
  await home.publisher.publish(snapshot.snapshotId);
});
after(async () => {
  await home?.host.destroy();
  rmSync(folder, { recursive: true });
});

/** `change` gives what the store answers for a range. */
async function onColdHost({ snapshotId, machine }, work, change = (data) => data) {
  const requests = [];
  const noted = (key) => {
    requests.push(key);
    return key;
  };
  const away = await BareDisks.start({
    get: (key) => store.get(noted(key)),
    getRange: async (key, offset, bytes) => change(await store.getRange(noted(key), offset, bytes)),
  });
  try {
    // As when a hint and its activity come together.
    const starts = [() => undefined, () => away.host.restore({ snapshotId, machine })];
    const [, vm] = await Promise.all(starts.map((start) => away.fetcher.withSnapshot(snapshotId, start)));
    await work(vm, requests);
    await away.host.remove(vm);
  } finally {
    await away.host.destroy();
  }
}

async function firstCommand({ guest }) {
  const launch = { cmd: '/bin/bash', args: ['-l', '-c', 'true'], user: 'user', directory: '', envs: {} };
  const environment = { PATH: defaultPath, SHLVL: '1' };
  const { command } = await guest.commands.start({ ...launch, environment, stdin: false, timeoutMs: 0 }, () => {});
  assert.equal((await command.exit).code, 0);
}

test('a first command on a cold host takes a few requests, from a template and from its snapshot', async (t) => {
  await onColdHost(template, async (vm, requests) => {
    await firstCommand(vm);
    t.diagnostic(`${requests.length} requests for the template`);
    assert.ok(requests.length <= 12, requests.join());
  });
  await onColdHost(snapshot, async (vm, requests) => {
    await firstCommand(vm);
    t.diagnostic(`${requests.length} requests for the snapshot`);
    // What it touches outside its working set varies. With no set it takes over a hundred.
    assert.ok(requests.length <= 30, requests.join());
    assert.equal(requests.filter((key) => !key.startsWith('packs/')).length, 1);
    assert.equal(await run(vm, 'md5sum < /dev/shm/noise'), digest);
  });
});

test('start ranges that fail or arrive damaged cost only time', async () => {
  const { ranges } = (await readRoot(store, snapshot.snapshotId)).start;
  let spoilt = 0;
  const spoil = (data) => {
    if (!ranges.some(({ bytes, chunks }) => chunks > 1 && bytes === data.length)) return data;
    if (++spoilt % 3 === 0) throw new Error('The store is down');
    return data.fill(0, spoilt % 3 === 1 ? indexBytes : 0);
  };
  await onColdHost(snapshot, async (vm) => assert.equal(await run(vm, 'md5sum < /dev/shm/noise'), digest), spoil);
  assert.ok(spoilt >= 3);
});
