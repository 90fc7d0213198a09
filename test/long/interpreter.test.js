/** `coppice template add code-interpreter`, and E2B's two SDKs for it. test/unit has the server's edge cases. */
import assert from 'node:assert/strict';
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { after, afterEach, before, describe, test } from 'node:test';
import { NotFoundError, Sandbox, Template, TimeoutError } from '@e2b/code-interpreter';
import { build, templateCommand } from '../support/builds.js';
import { hourMs, sh } from '../support/client.js';
import { extraPackage, findSdkPython, serveWheels } from '../support/interpreter.js';
import { Local } from '../support/local.js';
import { repository, runToEnd } from '../support/processes.js';
import { runPython } from '../support/python.js';
import { rlClient } from '../support/rl.js';
import { withoutPython } from '../support/tools.js';
import { timeScale, until } from '../support/wait.js';

let local;

const create = (options) => Sandbox.create({ ...local.options, timeoutMs: hourMs, ...options });
const run = (sandbox, code, options) => sandbox.runCode(code, { timeoutMs: 120_000 * timeScale, ...options });

/** What the code printed, or else its value. */
async function answer(sandbox, code, options) {
  const { error, logs, text } = await run(sandbox, code, options);
  assert.equal(error, undefined);
  return logs.stdout.join('').trim() || text;
}

const request = ({ sandboxId }, port, path, { headers, ...more } = {}) =>
  fetch(local.url + path, { ...more, headers: { 'e2b-sandbox-id': sandboxId, 'e2b-sandbox-port': port, ...headers } });

const counters = {
  python: { start: 'n = 10', add: (amount) => `n += ${amount}; n` },
  javascript: { start: 'let n = 10', add: (amount) => `n += ${amount}` },
  bash: { start: 'n=10', add: (amount) => `echo $((n += ${amount}))` },
};
const inEachLanguage = (sandbox, codeOf) =>
  Promise.all(Object.entries(counters).map(([language, code]) => answer(sandbox, codeOf(code), { language })));
const startCounters = (sandbox) => inEachLanguage(sandbox, ({ start }) => start);
const addToCounters = (sandbox, amount) => inEachLanguage(sandbox, ({ add }) => add(amount));

describe('the code interpreter', { skip: !findSdkPython() && withoutPython }, () => {
  before(async () => {
    local = await Local.start(await serveWheels());
    const { status, stdout, stderr } = await templateCommand(local, ['add', 'code-interpreter']);
    assert.deepEqual([status, stdout], [0, 'code-interpreter-v1:default\n'], stderr);
  });
  afterEach(() => local.killAll());
  after(() => local?.destroy());

  test('runs each language as root in the home folder, and streams its output', async () => {
    const sandbox = await create();
    for (const [language, code] of Object.entries({
      python: 'import os; print(os.getuid(), os.getcwd())',
      js: 'console.log(process.getuid(), process.cwd())',
      ts: 'const id: number = process.getuid(); console.log(id, process.cwd())',
      bash: 'echo $UID $PWD',
    })) {
      assert.equal(await answer(sandbox, code, { language }), '0 /home/user', language);
    }
    assert.equal(await sh(sandbox, 'echo $USER $PWD'), 'user /home/user');
    // It ends only if its first line is heard while it runs.
    const waiting = 'import time\nprint("waiting", flush=True)\nwhile not os.path.exists("heard"): time.sleep(0.1)';
    assert.equal(await answer(sandbox, waiting, { onStdout: () => sandbox.files.write('heard', '') }), 'waiting');
  });

  test('gives charts, data frames and errors', async () => {
    const sandbox = await create();
    const plot = 'import matplotlib.pyplot as plt; plt.plot([1, 2], [3, 4]); plt.xlabel("Time (s)"); plt.show()';
    const [{ png, chart }] = (await run(sandbox, plot)).results;
    assert.equal(Buffer.from(png, 'base64').toString('latin1', 1, 4), 'PNG');
    assert.deepEqual([chart.type, chart.x_unit, chart.elements[0].points.flat()], ['line', 's', [1, 3, 2, 4]]);

    const [{ data, html }] = (await run(sandbox, 'import pandas; pandas.DataFrame({"a": [1.5, None]})')).results;
    assert.deepEqual(data, { a: [1.5, null] });
    assert.match(html, /<table/);

    const { error, executionCount } = await run(sandbox, '1 / 0');
    assert.deepEqual([error.name, error.value, executionCount], ['ZeroDivisionError', 'division by zero', 3]);
    assert.match(error.traceback, /^----> 1 1 \/ 0$/m);
    assert.equal((await run(sandbox, 'null.a', { language: 'js' })).error.name, 'TypeError');
    await assert.rejects(run(sandbox, '1', { language: 'r' }), /There is no kernel for 'r'/);
  });

  test("the manual's example prints what it says", async () => {
    const [, example] = /```ts\n(.*?)```/s.exec(readFileSync(join(repository, 'docs/interpreter.md'), 'utf8'));
    const command = [process.execPath, '--input-type=module', '--eval', example];
    const { stdout, stderr } = await runToEnd(command, local.variables, { cwd: repository });
    assert.equal(stdout, "line\n[ '12\\n' ]\n", stderr);
  });

  test('contexts are apart, and can be listed, restarted and removed', async () => {
    const sandbox = await create();
    const context = await sandbox.createCodeContext({ cwd: '/tmp' });
    assert.equal(await answer(sandbox, 'import os; own = os.getcwd(); own', { context }), '/tmp');
    assert.equal((await run(sandbox, 'own')).error.name, 'NameError');
    assert.deepEqual(
      (await sandbox.listCodeContexts()).map(({ id }) => id),
      ['python', 'javascript', 'bash', context.id],
    );
    await sandbox.restartCodeContext(context);
    assert.equal((await run(sandbox, 'own', { context })).error.name, 'NameError');
    await sandbox.removeCodeContext(context);
    await assert.rejects(run(sandbox, '1', { context }), NotFoundError);
  });

  test("code has the sandbox's variables, up to their limit, and a caller cannot forge them", async () => {
    const sandbox = await create({ envs: { A: 'é😀', LONG: 'x'.repeat(65_000) } });
    const code = 'import os; print(os.environ["A"], len(os.environ["LONG"]))';
    assert.equal(await answer(sandbox, code, { envs: { A: 'own' } }), 'own 65000');
    assert.equal(await answer(sandbox, code), 'é😀 65000');

    const headers = {
      'e2b-traffic-access-token': sandbox.trafficAccessToken,
      'x-coppice-environment': btoa('{"A": "forged", "LONG": ""}'),
    };
    const body = JSON.stringify({ code });
    assert.match(await (await request(sandbox, 49999, '/execute', { method: 'POST', headers, body })).text(), / 65000/);

    const echo = 'Deno.serve({ port: 8000 }, ({ headers }) => Response.json([...headers.keys()])); 0';
    await answer(sandbox, echo, { language: 'js' });
    const heard = await (await request(sandbox, 8000, '/', { headers })).json();
    assert.ok(heard.includes('host') && !heard.includes('x-coppice-environment'), heard.join());
  });

  test("its port needs the sandbox's own token, in a fork too", async () => {
    const source = await create();
    const [child] = await local.fork(source);
    const statusOf = async (sandbox, token) =>
      (await request(sandbox, 49999, '/contexts', { headers: token && { 'e2b-traffic-access-token': token } })).status;
    for (const sandbox of [source, child]) {
      assert.deepEqual([await statusOf(sandbox), await statusOf(sandbox, sandbox.trafficAccessToken)], [403, 200]);
    }
    assert.equal(await statusOf(child, source.trafficAccessToken), 403);
  });

  test("its port needs the token in an episode's sandbox too", async () => {
    const episode = await rlClient(local).reset({
      id: 'a',
      instruction: 'b',
      verify: 'true',
      template: 'code-interpreter-v1',
    });
    const { sandboxId } = await episode.describe();
    assert.equal((await request({ sandboxId }, 49999, '/contexts')).status, 403);
    const fork = await local.call('POST', `/coppice/v1/episodes/${episode.episodeId}/fork`, {});
    const headers = { 'e2b-traffic-access-token': fork.trafficAccessToken };
    assert.equal((await request(fork, 49999, '/contexts')).status, 403);
    assert.equal((await request(fork, 49999, '/contexts', { headers })).status, 200);
    await episode.close();
  });

  test('a run is interrupted when its caller gives up', async () => {
    const sandbox = await create();
    await startCounters(sandbox);
    const endless = { python: 'import time; time.sleep(3000)', javascript: 'for (;;);', bash: 'sleep 3000' };
    for (const [language, code] of Object.entries(endless)) {
      await assert.rejects(run(sandbox, code, { language, timeoutMs: 3000 * timeScale }), TimeoutError);
    }
    assert.deepEqual(await addToCounters(sandbox, 1), ['11', '11', '11']);
  });

  test("a fork keeps a context's variables, and then goes its own way", async () => {
    const source = await create();
    await startCounters(source);
    const context = await source.createCodeContext();
    await answer(source, 'import os; rows = [1]', { context });
    const [first, second] = await local.fork(source, 2);
    assert.deepEqual(await addToCounters(first, 1), ['11', '11', '11']);
    assert.deepEqual(await addToCounters(second, 2), ['12', '12', '12']);
    assert.deepEqual(await addToCounters(source, 3), ['13', '13', '13']);
    assert.equal(
      await answer(first, 'print(rows, os.getenv("E2B_SANDBOX_ID"))', { context }),
      `[1] ${first.sandboxId}`,
    );
  });

  test('a run in progress at a fork goes on in the source, and is interrupted in the child', async () => {
    const source = await create();
    const code =
      'import os, time\nstate = "begun"; open("begun", "w")\nwhile not os.path.exists("go"): time.sleep(0.1)';
    const running = answer(source, `${code}\nstate = "ended"; state`);
    await until('the run has begun', () => source.files.exists('begun'));
    const [child] = await local.fork(source);
    assert.equal(await answer(child, 'state'), 'begun');
    await source.files.write('go', '');
    assert.equal(await running, 'ended');
  });

  test('variables outlast a pause', async () => {
    const sandbox = await create();
    await startCounters(sandbox);
    await sandbox.pause();
    const resumed = await Sandbox.connect(sandbox.sandboxId, local.options);
    assert.deepEqual(await addToCounters(resumed, 1), ['11', '11', '11']);
  });

  test('sandboxes of the template draw different random numbers', async () => {
    const sandboxes = [await create(), await create()];
    for (const [language, code] of [
      ['python', 'import random; random.random()'],
      ['python', 'import numpy; numpy.random.rand()'],
      ['js', 'Math.random()'],
      ['bash', 'echo $RANDOM $RANDOM $RANDOM'],
    ]) {
      assert.notEqual(...(await Promise.all(sandboxes.map((sandbox) => answer(sandbox, code, { language })))), code);
    }
  });

  test('the server comes back when it is killed', async () => {
    const sandbox = await create({ envs: { A: 'still here' } });
    const pid = await answer(sandbox, 'import os; os.getppid()');
    await sh(sandbox, `kill -9 ${pid}`, { user: 'root' });
    await until('it answers', () => sandbox.listCodeContexts(), 180_000);
    assert.equal(await answer(sandbox, `import os; print(os.getppid() == ${pid}, os.getenv("A"))`), 'False still here');
  });

  test('a template that is built on it has more packages, and one that breaks the server says why', async () => {
    const base = () => Template().fromTemplate('code-interpreter-v1');
    const size = { cpuCount: 2, memoryMB: 1024 };
    await build(local, base().pipInstall(extraPackage), 'more', size);
    const sandbox = await create({ template: 'more' });
    assert.equal(await answer(sandbox, 'import humanize; humanize.intcomma(1000)'), '1,000');
    assert.equal((await request(sandbox, 49999, '/contexts')).status, 403);

    const lines = [];
    const broken = base().runCmd('pip uninstall --yes aiohttp');
    await assert.rejects(build(local, broken, 'broken', { ...size, onLine: (line) => lines.push(line) }));
    assert.match(lines.join('\n'), /ImportError|ModuleNotFoundError/);
  });

  test("E2B's Python SDK works", () => runPython(findSdkPython(), local, ['test/long/interpreter_client.py']));
});
