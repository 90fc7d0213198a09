import assert from 'node:assert/strict';
import { existsSync, mkdirSync, readFileSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import { test } from 'node:test';
import { Supervisor } from '../../dist/cli/supervisor.js';
import { scratchFolder, supervisedPid } from '../support/processes.js';
import { until } from '../support/wait.js';

test('a service runs only once its pid is on file, and under that pid', async (t) => {
  const folder = scratchFolder();
  const supervisor = new Supervisor(folder);
  t.after(() => supervisor.stop(() => true).then(() => rmSync(folder, { recursive: true })));
  const mark = join(folder, 'has-run');
  await supervisor.add({ name: 'service', command: ['sh', '-c', 'echo $$ > "$0"; exec sleep 60', mark] });

  const pidFile = join(folder, 'pids/service');
  mkdirSync(pidFile);
  supervisor.start('service');
  try {
    await until('it has failed to start three times', () => supervisor.findFailing(), 10_000);
    assert.equal(existsSync(mark), false);
  } finally {
    rmSync(pidFile, { recursive: true });
  }
  const pid = await until('it runs', () => Number(readFileSync(mark, 'utf8')));
  assert.equal(supervisedPid(folder, 'service'), pid);
});
