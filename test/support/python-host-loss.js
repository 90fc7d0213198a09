import assert from 'node:assert/strict';
import { Fleet } from './fleet.js';
import { Child, repository } from './processes.js';
import { pythonVariables } from './python.js';

/** The script prints "Lose the host", reads a line once that is done, and must exit with 0. */
export async function runThroughHostLoss(t, python, script) {
  const fleet = await Fleet.start();
  t.after(() => fleet.destroy());
  const lost = await fleet.addMachine();
  const trainer = new Child([python, script], pythonVariables(fleet), { cwd: repository, stdio: 'pipe' });
  t.after(() => trainer.kill());
  await trainer.awaitOutput(/Lose the host/, 600_000);
  await fleet.addMachine();
  await lost.powerOff({ wipe: true });
  trainer.process.stdin.end('\n');
  const { status, stderr } = await trainer.closed;
  assert.equal(status, 0, stderr);
}
