/** The Python package against real VMs. Its tests are in python/tests/live. */
import assert from 'node:assert/strict';
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { after, before, describe, test } from 'node:test';
import { completion, startChatServer } from '../support/chat-server.js';
import { Local } from '../support/local.js';
import { codeBlocksOf } from '../support/markdown.js';
import { repository } from '../support/processes.js';
import { runPytest, runPython } from '../support/python.js';
import { runThroughHostLoss } from '../support/python-host-loss.js';
import { findPackagePython, findSeaweed, withoutPython, withoutSeaweed } from '../support/tools.js';
import { installedFrom } from './python.tools.js';

const python = findPackagePython();
const skip = !python && withoutPython;

describe('on one machine', { skip }, () => {
  let local;
  let model;
  let bare;
  before(async () => {
    local = await Local.start();
    model = await startChatServer(({ outputs }) => ['echo hello | tee greeting', 'seq 2 > log'][outputs.length]);
    bare = await startChatServer(() => completion({ content: 'Done.' }));
  });
  after(async () => {
    for (const server of [model, bare]) server?.stop();
    await local?.destroy();
  });
  const models = () => ({ MODEL_URL: model.policy.baseUrl, BARE_URL: bare.policy.baseUrl });

  test('episodes, starts, tasks and rollouts', async () => {
    await runPytest(python, local, ['python/tests/live'], models());
  });

  test('the examples of the manual print what it says', async () => {
    const blocks = codeBlocksOf(readFileSync(join(repository, 'docs/python.md'), 'utf8'));
    const examples = blocks.filter(({ language }) => language === 'python').map(({ text }) => text);
    const promised = [...examples.join('').matchAll(/print\(.*\) {2}# (.*)/g)].map(([, line]) => line);
    assert.notEqual(promised.length, 0);
    const printed = await runPython(python, local, ['-c', examples.join('\n')], models());
    assert.deepEqual(printed.trimEnd().split('\n'), promised);
  });

  for (const source of ['wheel', 'git']) {
    test(`installed from its ${source}, it runs a trainer's loop`, async () => {
      const runInstalled = (...args) => runPython(installedFrom(`${source}/bin/python`), local, ['-I', ...args]);
      const marker = 'import importlib.resources as r; print((r.files("coppice") / "py.typed").resolve(strict=True))';
      assert.ok((await runInstalled('-c', marker)).includes(`/${source}/lib/`));
      assert.match(await runInstalled('examples/trainer_loop.py'), /update 0: rewards \[1.0, 0.0\]/);
    });
  }
});

test("after a host's loss it rewinds or replays", { skip: skip || (!findSeaweed() && withoutSeaweed) }, (t) =>
  runThroughHostLoss(t, python, 'python/tests/live/host_loss.py'),
);
