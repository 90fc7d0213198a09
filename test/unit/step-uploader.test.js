/** The uploads of the checkpoints that steps take, with a real daemon, publisher and collector. */
import assert from 'node:assert/strict';
import { randomBytes } from 'node:crypto';
import { rmSync, writeFileSync } from 'node:fs';
import { readFile } from 'node:fs/promises';
import { join } from 'node:path';
import { afterEach, beforeEach, test } from 'node:test';
import { CoppiceError } from '../../dist/domain/errors.js';
import { StepUploader } from '../../dist/host/rl/step-uploader.js';
import { Catalog } from '../../dist/storage/catalog/catalog.js';
import { collectGarbage } from '../../dist/storage/collection/collector.js';
import { readRoot } from '../../dist/storage/remote/manifest.js';
import { stepPinOf } from '../../dist/storage/rl/step-pins.js';
import { FolderStore } from '../../dist/storage/stores/folder-store.js';
import { BareDisks, holdLargePuts, writeAt } from '../support/bare-disks.js';
import { scratchFolder } from '../support/processes.js';
import { until } from '../support/wait.js';

const mb = 2 ** 20;
let folder;
let store;
let catalog;
let hosts;
let home;
let uploader;
let errors;

async function startHost() {
  hosts.push(await BareDisks.start(store));
  return hosts.at(-1);
}

beforeEach(async () => {
  folder = scratchFolder();
  store = new FolderStore(folder);
  catalog = new Catalog(store);
  hosts = [];
  errors = [];
  home = await startHost();
  const log = { warn() {}, error: ({ snapshotId }) => errors.push(snapshotId) };
  uploader = new StepUploader(home.storage, home.publisher, catalog.rl, log);
});
afterEach(async () => {
  for (const { host } of hosts) await host.destroy();
  rmSync(folder, { recursive: true });
});

async function capture(sandboxId, step, disk) {
  const pin = stepPinOf('e', { sandboxId, placement: { epoch: 1 } }, step);
  await home.capture(disk, pin);
  await home.storage.call('awaitLocal', pin.snapshotId);
  return pin;
}

const captureNoise = async (sandboxId, step) => capture(sandboxId, step, await home.fromImage(randomBytes(mb)));
const untilStored = ({ snapshotId }) => until(`${snapshotId} is in the store`, () => readRoot(store, snapshotId));

async function removeSandboxes(...sandboxIds) {
  for (const sandboxId of sandboxIds) uploader.sandboxRemoved(sandboxId);
  await until('no step has a pin', async () =>
    Object.keys((await home.storage.call('status')).pins).every((name) => !name.startsWith('step-')),
  );
}

test("the host's hold alone keeps a step's checkpoint from the collector, until its episode closes", async () => {
  const image = randomBytes(mb);
  const pin = await capture('box', 1, await home.fromImage(image));
  uploader.pinned(pin.name);
  await removeSandboxes('box');
  const collect = (...open) => collectGarbage(catalog, { graceMs: 0, isWorkflowOpen: async (id) => open.includes(id) });

  assert.equal((await collect('episode-e')).objects, 0);
  const { file } = await (await startHost()).open(pin.snapshotId);
  assert.ok((await readFile(file)).equals(image));
  await collect();
  assert.deepEqual([await store.list('manifests/'), await store.list('packs/')], [[], []]);
});

test('a damaged checkpoint is given up, and one that only seemed so is not', async (t) => {
  const pins = [await captureNoise('box', 1), await captureNoise('box', 2)];
  const [damaged, sound] = pins;
  writeFileSync(join(home.host.paths.snapshots, damaged.snapshotId), 'damaged');
  t.mock
    .method(home.publisher, 'publish')
    .mock.mockImplementationOnce(() => Promise.reject(new CoppiceError('Corrupt', 'A bad read')));
  for (const { name } of pins) uploader.pinned(name);
  await untilStored(sound);
  await removeSandboxes('box');
  assert.deepEqual([errors, await readRoot(store, damaged.snapshotId)], [[damaged.snapshotId], undefined]);
});

test('large checkpoints keep no small one waiting, and few are under way at a time', async (t) => {
  // All need the same large layer, which is cheaper than one each.
  const image = await home.capture(await home.fromImage(randomBytes(66 * mb)));
  const large = [];
  for (const sandboxId of ['a', 'b', 'c', 'd', 'e']) {
    const disk = await home.open(image);
    await writeAt(disk, 0, randomBytes(4096));
    large.push(await capture(sandboxId, 1, disk));
  }
  const small = await captureNoise('small', 1);
  const { held, gate } = holdLargePuts(store);
  const publish = t.mock.method(home.publisher, 'publish');

  for (const { name } of large) uploader.pinned(name);
  await held.promise;
  uploader.pinned(small.name);
  await untilStored(small).finally(() => gate.resolve());
  assert.equal(publish.mock.callCount(), 2 + 1);
  for (const pin of large) await untilStored(pin);
  await removeSandboxes(...[...large, small].map(({ sandboxId }) => sandboxId));
});
