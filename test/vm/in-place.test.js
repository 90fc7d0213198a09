/** A guest under load is checkpointed in place again and again. `CHECKPOINTS` says how often. */
import assert from 'node:assert/strict';
import { readFileSync } from 'node:fs';
import { after, test } from 'node:test';
import { BareHost, run, start } from '../support/bare-host.js';
import { compile } from '../support/compile.js';
import { sleep, until } from '../support/wait.js';

const checkpoints = Number(process.env.CHECKPOINTS ?? 40);
const children = 4;
let host;
after(() => host?.destroy());

/** Has churn.c check all of its pages. */
async function roundsDoneIn({ guest }) {
  const [churn] = guest.commands.running();
  assert.ok(churn, 'it has found a wrong page, and exited');
  let output = '';
  churn.listen(({ data }) => void (output += data));
  await churn.write(Buffer.from('?'));
  await until('it answers', () => output.endsWith('\n'));
  assert.match(output, /^right after \d+ rounds\n$/);
  return Number(/\d+/.exec(output)[0]);
}

test('a guest that keeps writing and freeing memory and disk finds every page right, and so do its children', async (t) => {
  host = await BareHost.start();
  const source = await host.restore(await host.boot({ cpuCount: 1, memoryMb: 256 }));
  const program = readFileSync(compile('churn', host.dataDir));
  await source.guest.files.write('/root/churn', { uid: 0, gid: 0, home: '/' }, [program]);
  await run(source, 'chmod +x /root/churn');
  await start(source, 'exec /root/churn', () => {});
  const atFirst = await roundsDoneIn(source);

  const kept = [];
  for (let count = 1; count <= checkpoints; count++) {
    await sleep(20 * (count % 5));
    const snapshot = await host.checkpoint(source);
    if (count % Math.floor(checkpoints / children) === 0) kept.push(snapshot);
    else await host.storage.call('unpin', `test-${snapshot.snapshotId}`);
  }
  const askedAt = Date.now();
  const guestTime = Number(await run(source, 'date +%s%3N'));
  assert.ok(guestTime > askedAt - 1000 && guestTime < Date.now() + 1000, `off by ${guestTime - Date.now()} ms`);
  const atLast = await roundsDoneIn(source);
  t.diagnostic(`${atLast - atFirst} rounds during ${checkpoints} checkpoints`);
  assert.ok(atLast > atFirst + checkpoints);

  const drawn = new Set([await run(source, 'cat /proc/sys/kernel/random/uuid')]);
  kept.push(await host.capture(source));
  for (const snapshot of kept) {
    const child = await host.restore(snapshot);
    await roundsDoneIn(child);
    drawn.add(await run(child, 'cat /proc/sys/kernel/random/uuid'));
    assert.equal(await run(child, 'dmesg | grep -ciE "I/O error|oops|bug:" || true'), '0');
    await host.remove(child);
  }
  assert.equal(drawn.size, kept.length + 1);
});
