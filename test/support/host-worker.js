import assert from 'node:assert/strict';

const killAndAwaitRestart = `set -e; file=~/.local/share/coppice/pids/$1; old=$(cut -d' ' -f1 "$file"); kill -KILL "$old"
for _ in $(seq 120); do [ "$(cut -d' ' -f1 "$file")" = "$old" ] || exit 0; sleep 1; done; exit 1`;

/** Kills the worker of one of `startTwoHosts`' hosts, and no other process. Returns once it has been started again. */
export async function killHostWorker(cluster, hostId) {
  const machine = cluster.machines?.get(hostId);
  if (!machine) return cluster.killAndAwaitRestart(`host-${hostId}`);
  let output = '';
  const status = await machine.run([`host-${hostId}`], {}, ({ data }) => void (output += data), killAndAwaitRestart);
  assert.equal(status, 0, output);
}
