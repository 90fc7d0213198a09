/** Volumes in real guests, on hosts that share only Temporal and S3. */
import assert from 'node:assert/strict';
import { createCipheriv, createHash } from 'node:crypto';
import { after, afterEach, before, describe, test } from 'node:test';
import { sh } from '../support/client.js';
import { runPython } from '../support/python.js';
import { allResults, rlClient } from '../support/rl.js';
import { findPython, findSeaweed, withoutPython, withoutSeaweed } from '../support/tools.js';
import { startLosableHosts } from '../support/two-hosts.js';
import { timeScale, until } from '../support/wait.js';

const isNested = process.env.TEST_HOSTS === 'emulated';
/** A guest inside an emulated host would take hours over the whole of it. */
const { megabytes, forks } = isNested ? { megabytes: 8, forks: 2 } : { megabytes: 1024, forks: 8 };

describe('volumes', { skip: !findSeaweed() && withoutSeaweed }, () => {
  let cluster;
  let firstHost;
  before(async () => {
    cluster = await startLosableHosts();
    firstHost = await cluster.addMachine();
  });
  afterEach(() => cluster.killAll());
  after(() => cluster?.destroy());

  test('sandboxes, their forks and the content routes see the same files in a shared mount', async () => {
    const volume = await cluster.createVolume('shared');
    await volume.writeFile('/from/api.txt', 'from the API', { force: true });
    const first = await cluster.create({ volumeMounts: { '/mnt/a b': volume, '/home/user/again': 'shared' } });
    assert.deepEqual(
      (await first.getInfo()).volumeMounts.map(({ name }) => name),
      ['shared', 'shared'],
    );
    assert.equal(await sh(first, 'cat "/mnt/a b/from/api.txt" again/from/api.txt'), 'from the APIfrom the API');
    const sum = await sh(
      first,
      `set -e; cd again; head -c 5000000 /dev/urandom > big; truncate -s 4500000 big; echo end >> big
       mkdir -p d/e; ln -s ../big d/link; mv d moved; echo 'echo ran' > run; chmod 755 run; ./run >&2; touch -d @1000 run
       exec 3< run; cp run gone; exec 4< gone; rm gone; grep -q ran <&4; ! rmdir moved 2>/dev/null; sha256sum < moved/link`,
    );
    assert.equal(
      createHash('sha256')
        .update(await volume.readFile('/big', { format: 'bytes' }))
        .digest('hex'),
      sum.slice(0, 64),
    );
    const { mode, uid, mtime } = await volume.getInfo('/run');
    assert.deepEqual([mode, uid, mtime.getTime()], [0o755, 1000, 1000_000]);

    // It has a file open across the fork.
    await first.commands.run(
      'exec 3> again/held; echo before >&3; until [ -e /tmp/go ]; do sleep 0.2; done; echo after >&3',
      { background: true, timeoutMs: 0 },
    );
    await until('it has written', async () => (await sh(first, 'cat again/held')) === 'before');
    const [child] = await cluster.fork(first);
    await sh(child, 'echo child > again/from/api.txt; touch /tmp/go');
    assert.equal(await sh(first, 'cat again/from/api.txt'), 'child');
    await until("the child's write comes", async () => (await volume.readFile('/held')) === 'before\nafter\n');
    const replacing =
      'exec 3< again/big; head -c 9 <&3 >/dev/null; touch /tmp/opened; until [ -e /tmp/replaced ]; do sleep 0.2; done';
    const reading = sh(first, `${replacing}; cat <&3 2>&1 >/dev/null; true`);
    await until('it has opened the file', () => first.files.exists('/tmp/opened'));
    await volume.writeFile('/big', new Blob([Buffer.alloc(5_000_000)]), { force: true });
    await first.files.write('/tmp/replaced', '');
    assert.match(await reading, /Stale file handle/);
    await volume.remove('/moved');
    assert.equal(await sh(child, 'ls again'), 'big\nfrom\nheld\nrun');
  });

  test('a snapshot gives only the mounts that a create names, and one that cannot be made fails the create', async () => {
    const one = await cluster.createVolume('one');
    const two = await cluster.createVolume('two');
    await one.writeFile('/one', '1');
    await two.writeFile('/two', '2');
    const source = await cluster.create({ volumeMounts: { '/data': 'one:cow' } });
    await sh(source, 'touch /data/mine');
    const { snapshotId } = await source.createSnapshot();
    const seenWith = async (volumeMounts) => {
      const sandbox = await cluster.create({ volumeMounts }, snapshotId);
      return sh(sandbox, 'ls /data').finally(() => sandbox.kill());
    };
    assert.equal(await seenWith(undefined), '');
    assert.equal(await seenWith({ '/data': two }), 'two');
    await one.writeFile('/later', '');
    assert.equal(await seenWith({ '/data': 'one:cow' }), 'later\nmine\none');
    await assert.rejects(seenWith({ '/etc/passwd/x': one }), /400.*Cannot mount the volume one at .*Not a directory/);
    await assert.rejects(seenWith({ '/data': 'absent' }), /400.*no volume named absent/);
  });

  test(`${forks} forks read a read-only volume of ${megabytes} MiB for one fetch of it`, async (t) => {
    const volume = await cluster.createVolume('large');
    const noise = createCipheriv('aes-128-ctr', Buffer.alloc(16), Buffer.alloc(16));
    const hash = createHash('md5');
    let left = megabytes;
    const pull = (stream) => {
      if (left-- === 0) return stream.close();
      const piece = noise.update(Buffer.alloc(1 << 20));
      hash.update(piece);
      stream.enqueue(piece);
    };
    await volume.writeFile('/data', new ReadableStream({ pull }));
    const source = await cluster.create({ volumeMounts: { '/data': 'large:ro' } });
    const children = await cluster.fork(source, forks);
    await volume.writeFile('/data', 'replaced', { force: true });

    const fetches = [];
    cluster.s3.onRequest = ({ method, url }) =>
      void (method === 'GET' && url.includes('volumes/objects/') && fetches.push(url));
    const startedAt = Date.now();
    const sums = await Promise.all(
      children.map((child) => sh(child, 'md5sum < /data/data', { timeoutMs: 1800_000 * timeScale })),
    );
    t.diagnostic(`${fetches.length} objects fetched, ${(Date.now() - startedAt) / 1000} s`);
    assert.deepEqual(sums, Array(forks).fill(`${hash.digest('hex')}  -`));
    assert.ok(fetches.length >= megabytes / 2);
    assert.equal(new Set(fetches).size, fetches.length);
    assert.match(
      await sh(source, 'sudo mount -o remount,rw /data; sudo touch /data/x 2>&1; true'),
      /Read-only file system/,
    );
  });

  test("a task's episodes each change a copy of their own, and a diff shows it", async () => {
    const volume = await cluster.createVolume('set');
    await volume.writeFile('/count', '0\n');
    await volume.writeFile('/same', 'same\n');
    const volumes = [{ name: 'set', path: '/data', mode: 'copy-on-write' }];
    const task = {
      id: 't',
      instruction: '',
      volumes,
      solution: 'echo 1 >> /data/count',
      verify: 'test $(wc -l < /data/count) = 2',
    };
    const rollout = await rlClient(cluster).startRollout({
      tasks: [task],
      policy: { type: 'oracle' },
      groupSize: 2,
      episode: { keep: 'all' },
    });
    const results = await allResults(rollout);
    assert.deepEqual(
      results.map(({ reward }) => reward),
      [1, 1],
    );
    assert.equal(await volume.readFile('/count'), '0\n');
    const { files } = await cluster.call('POST', `/coppice/v1/episodes/${results[0].episode}/diff`, {
      from: 0,
      path: '/data',
    });
    assert.deepEqual(
      files.map(({ path }) => path),
      ['/data/count'],
    );
    const refusal = await cluster.request('POST', '/coppice/v1/episodes', {
      task: { ...task, volumes: [{ ...volumes[0], mode: 'shared' }] },
    });
    assert.equal(refusal.status, 400);
  });

  test(
    "a damaged volume is the cluster's fault, and gives no reward of 0",
    { skip: isNested && 'SKIPPED: it takes too long here' },
    async () => {
      const volume = await cluster.createVolume('damaged');
      await volume.writeFile('/answers', 'x'.repeat(7777));
      const { store } = cluster.catalog;
      const { key } = (await store.list(`volumes/objects/${volume.volumeId}/`)).find(({ bytes }) => bytes === 7777);
      await store.delete(key);
      const task = {
        id: 't',
        instruction: '',
        volumes: [{ name: 'damaged', path: '/data' }],
        verify: 'grep -q x /data/answers',
      };
      const [result] = await allResults(
        await rlClient(cluster).startRollout({ tasks: [task], policy: { type: 'noop' }, groupSize: 1 }),
      );
      assert.deepEqual([result.reward, result.outcome], [null, 'infrastructure_error']);
      assert.match(result.error, /volume damaged failed: .* is missing/);
    },
  );

  test("Python's SDK uses volumes and secrets", { skip: !findPython() && withoutPython }, () =>
    runPython(findPython(), cluster, ['test/long/python_volumes.py']),
  );

  test("copy-on-write mounts diverge, and survive a pause, a fork, a reboot and their host's loss", async () => {
    const volume = await cluster.createVolume('model');
    for (const name of ['kept', 'changed', 'removed', 'unread']) await volume.writeFile(`/${name}`, `${name}\n`);
    const parent = await cluster.create({ volumeMounts: { '/data': 'model:cow' } });
    await sh(parent, 'cd /data; echo parent >> changed; rm removed');
    const [left, right] = await cluster.fork(parent, 2);
    await sh(left, 'echo left >> /data/changed');
    await sh(right, 'echo right > /data/new');
    await volume.writeFile('/unread', 'too late', { force: true });
    const contentOf = (sandbox, files = '*') => sh(sandbox, `cd /data; cat ${files} | xargs`);

    await left.pause();
    assert.equal(await contentOf(await cluster.connect(left.sandboxId), 'changed'), 'changed parent left');
    if (!isNested) {
      await cluster.call('POST', `/sandboxes/${right.sandboxId}/pause`, { memory: false });
      assert.equal(await contentOf(await cluster.connect(right.sandboxId), 'changed new'), 'changed parent right');
    }
    for (const sandbox of [parent, left, right]) await cluster.checkpoint(sandbox);
    const { hostId } = await cluster.addMachine();
    await firstHost.powerOff({ wipe: true });
    for (const sandbox of [parent, left, right]) {
      await until(
        'it is recovered',
        () => cluster.record(sandbox).then((now) => now.hostId === hostId && now.state === 'running'),
        180_000,
      );
    }
    assert.deepEqual(await Promise.all([parent, left, right].map((sandbox) => contentOf(sandbox))), [
      'changed parent kept unread',
      'changed parent left kept unread',
      'changed parent kept right unread',
    ]);
    assert.equal(await volume.readFile('/changed'), 'changed\n');
  });
});
