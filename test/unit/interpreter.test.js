/** The code interpreter's server with real kernels, on this machine's Python. test/long has it in a guest. */
import assert from 'node:assert/strict';
import { existsSync, mkdirSync, readFileSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import { after, before, describe, test } from 'node:test';
import { findServerPython } from '../support/interpreter.js';
import { freePorts } from '../support/local.js';
import { Child, repository, scratchFolder } from '../support/processes.js';
import { runMypy, runPython } from '../support/python.js';
import { withoutPython } from '../support/tools.js';
import { until } from '../support/wait.js';

const python = findServerPython();
const home = scratchFolder();
let server;
let url;

const call = (method, path, body, options) => fetch(url + path, { method, body: JSON.stringify(body), ...options });
const refusal = async (answer) => `${(await answer).status} ${await (await answer).text()}`;
const newContext = async (body) => (await (await call('POST', '/contexts', body)).json()).id;
const withVariables = (variables) => ({ headers: { 'x-coppice-environment': btoa(JSON.stringify(variables)) } });

async function outcomeOf(answer) {
  const lines = (await answer.text()).split('\n');
  assert.equal(answer.status, 200, lines[0]);
  const events = lines.slice(0, -1).map((line) => JSON.parse(line));
  assert.equal(events.at(-1).type, 'end_of_execution');
  const of = (type) => events.filter((event) => event.type === type);
  const printed = (type) => of(type).reduce((all, { text }) => all + text, '');
  return {
    events,
    count: of('number_of_executions')[0]?.execution_count,
    stdout: printed('stdout'),
    stderr: printed('stderr'),
    results: of('result'),
    text: of('result').at(-1)?.text,
    error: of('error').map(({ name, value }) => `${name}: ${value}`)[0],
  };
}

const run = async (code, body, options) => outcomeOf(await call('POST', '/execute', { code, ...body }, options));

/** `code` makes the file `begun`. Returns once it has. */
async function begin(code, body) {
  const leaving = new AbortController();
  const answer = await call('POST', '/execute', { code, ...body }, { signal: leaving.signal });
  await until('the run has begun', () => existsSync(join(home, 'begun')));
  rmSync(join(home, 'begun'));
  return { answer, leave: () => leaving.abort() };
}
const sleepInPython = 'open("begun", "w"); import time; time.sleep(3000)';

after(() => rmSync(home, { recursive: true }));

describe("the code interpreter's server", { skip: !python && withoutPython }, () => {
  before(async () => {
    const port = await freePorts();
    url = `http://127.0.0.1:${port}`;
    // With a history file, a shell that outlives its kernel writes into the folder while that is being removed.
    const variables = { HOME: home, TMPDIR: home, HISTFILE: '', PYTHONDONTWRITEBYTECODE: '1' };
    const cwd = join(repository, 'interpreter');
    server = new Child([python, '-m', 'server', '--port', port, '--home', home], variables, { cwd });
    await until('it listens', async () => server.hasExited || (await call('GET', '/health')).ok, 180_000);
    assert.ok(!server.hasExited, server.stderr);
  });
  after(() => server?.kill('SIGTERM'));

  test('passes strict mypy, and its packages need no others', async () => {
    const sources = ['interpreter/server', 'interpreter/kernels'];
    await runMypy('interpreter', ['--config-file=interpreter/mypy.ini', `--python-executable=${python}`, ...sources]);
    await runPython(python, undefined, ['-m', 'pip', 'check']);
  });

  test('refuses a bad request, and says why', async () => {
    const cases = [
      ['/execute', {}, /^400 code: Field required/],
      ['/execute', { code: '\ud800' }, /^400 The body: Invalid JSON/],
      ['/execute', { code: '', language: 'r' }, /^400 There is no kernel for 'r'; use python/],
      ['/execute', { code: '', language: 'js', context_id: 'python' }, /^400 Give either/],
      ['/execute', { code: '', context_id: 'gone' }, /^404 There is no context 'gone'/],
      ['/execute', { code: '', env_vars: { 'A=B': '' } }, /^400 env_vars.A=B/],
      ['/execute', { code: '', env_vars: { A: '\0' } }, /^400 env_vars.A/],
      ['/execute', { code: '', env_vars: { A: 'x'.repeat(64 << 10) } }, /^400 env_vars: may have at most 65536/],
      ['/execute', { code: 'x'.repeat(16 << 20) }, /^413 .*16777216/],
      ['/contexts', { language: 'java' }, /^400 There is no kernel for 'java'/],
      ['/contexts', { cwd: 'missing' }, /^400 cwd: .*missing' is not a folder/],
      ['/contexts/gone/restart', undefined, /^404/],
    ];
    for (const [path, body, expected] of cases) assert.match(await refusal(call('POST', path, body)), expected);
  });

  test('gives values as JSON that JavaScript can parse, and leaves out what has none', async () => {
    const frame = `import numpy as np, pandas as pd
pd.DataFrame({"n": [0.1 + 0.2, None], "when": pd.to_datetime(["2020-01-02", None]), 3: ["a", None]})`;
    assert.deepEqual((await run(frame)).results[0].data, {
      n: [0.1 + 0.2, null],
      when: ['2020-01-02T00:00:00', null],
      3: ['a', null],
    });
    const { results } = await run('{"a": [np.int8(1), float("inf"), np.arange(2)], 2: {3}}');
    assert.deepEqual(results[0].json, { a: [1, null, [0, 1]], 2: '{3}' });
    for (const code of ['loop = []; loop.append(loop); loop', 'pd.DataFrame({"a": range(1_000_001)})']) {
      const [{ text, json, data }] = (await run(code)).results;
      assert.deepEqual([typeof text, json, data], ['string', undefined, undefined]);
    }
    const shown = await run('display({"text/latex": "x", "a/b": "y"}, raw=True)');
    assert.deepEqual(shown.results, [{ type: 'result', is_main_result: false, latex: 'x', extra: { 'a/b': 'y' } }]);
  });

  test('shows an image that code saves, and a chart only once', async () => {
    const saved = await run('from PIL import Image; Image.new("RGB", (2, 2)).save("a.png")');
    assert.match(saved.results[0].png, /^iVBOR/);
    const { results } = await run('import matplotlib.pyplot as plt; plt.bar(["a"], [2]); plt.savefig("b.png")');
    assert.deepEqual(
      results.map(({ chart }) => chart?.type),
      ['bar'],
    );
  });

  test('sends long output in pieces, and an error for a result that no line holds', async () => {
    const { events, stdout } = await run('print("x" * 2_500_000)');
    assert.equal(stdout.length, 2_500_001);
    assert.ok(events.every(({ text = '' }) => text.length <= 1 << 20));
    assert.match((await run('display({"text/html": "x" * (32 << 20)}, raw=True)')).error, /^OutputTooLarge/);
  });

  for (const [language, print] of Object.entries({
    python: 'import os; print(os.getenv("A", "none"), os.getenv("B", "none"))',
    javascript: 'console.log(process.env.A ?? "none", process.env.B ?? "none")',
    bash: 'echo "${A-none} ${B-none}"',
  })) {
    test(`in ${language}, a run's variables lie over the sandbox's, for that run`, async () => {
      const awkward = `'"\\ $(x) \`y\` é😀\n!z`;
      const seen = async (ofSandbox, own) =>
        (await run(print, { language, env_vars: own }, withVariables(ofSandbox))).stdout;
      assert.equal(await seen({ A: 'a' }, { A: awkward, B: 'b', 'not-a-name': '' }), `${awkward} b\n`);
      assert.equal(await seen({ A: 'a' }), 'a none\n');
      assert.equal(await seen({ B: 'b', LONG: 'x'.repeat(64 << 10) }), 'none b\n');
      assert.equal(await seen({}), 'none none\n');
    });
  }

  test('JavaScript has all its output by the end of its run, and its syntax errors are named', async () => {
    const js = (code) => run(code, { language: 'js' });
    const lines = Array.from({ length: 5000 }, (_, index) => `${index}\n`);
    assert.equal((await js('for (let i = 0; i < 5000; i++) console.log(i)')).stdout, lines.join(''));
    assert.equal((await js('process.stdout.write(require("path").basename("/a/b"))')).stdout, 'b');
    assert.match((await js('let a = 1\nconst = 3')).error, /^SyntaxError: Unexpected token `=`.*\(line 2\)$/);
  });

  test('bash takes a cell as a script, and has the variables again after an exit', async () => {
    const bash = (code) => run(code, { language: 'bash' }, withVariables({ A: 'kept' }));
    assert.equal((await bash('cat; cat <<END\n\tone\nEND\necho "two!x"')).stdout, '\tone\ntwo!x\n');
    assert.equal((await bash('echo "open')).error, 'ExitStatus: 2');
    assert.equal((await bash('exit 3')).error, 'ExitStatus: 3');
    assert.equal((await bash('echo $A')).stdout, 'kept\n');
  });

  for (const [language, endless, print] of [
    ['python', `kept = 7; ${sleepInPython}`, 'print(kept)'],
    ['js', 'const kept = 7; Deno.writeTextFileSync("begun", ""); for (;;);', 'console.log(kept)'],
    ['bash', 'kept=7; (touch begun; exec sleep 3000); kept=8', 'echo $kept'],
  ]) {
    test(`${language} is interrupted when its caller leaves, and keeps its variables`, async () => {
      (await begin(endless, { language })).leave();
      assert.equal((await run(print, { language })).stdout, '7\n');
    });
  }

  test('JavaScript that awaits for ever costs its kernel, and the next run is told', async () => {
    const endless = 'Deno.writeTextFileSync("begun", ""); await new Promise((end) => setTimeout(end, 3e6))';
    (await begin(endless, { language: 'ts' })).leave();
    const { events, count, stderr, text } = await run('1 + 1', { language: 'ts' });
    assert.deepEqual([events[0].type, count, text], ['keepalive', 1, '2']);
    assert.match(stderr, /this is a new one/);
  });

  test('a kernel outlasts exit(), and one that dies is replaced', async () => {
    mkdirSync(join(home, 'inner'));
    const context = { context_id: await newContext({ cwd: 'inner' }) };
    assert.equal((await run('import os; exit(4)', context)).error, 'SystemExit: 4');
    assert.match((await run('os.kill(os.getpid(), 9)', context)).error, /^KernelError: The python kernel was killed/);
    assert.equal((await run('import os; os.getcwd()', context)).text, join(home, 'inner'));
  });

  test('runs queue up to a limit, one whose caller left is skipped, and a restart ends only the first', async () => {
    const context = { context_id: await newContext() };
    const { answer } = await begin(sleepInPython, context);
    const leaving = new AbortController();
    await call('POST', '/execute', { code: 'skipped', ...context }, { signal: leaving.signal });
    const queued = [];
    while (queued.length < 62) queued.push(await call('POST', '/execute', { code: `${queued.length}`, ...context }));
    assert.match(await refusal(call('POST', '/execute', { code: '', ...context })), /^429 .*64 runs queued/);
    leaving.abort();
    assert.equal((await call('POST', `/contexts/${context.context_id}/restart`)).status, 204);
    assert.match((await outcomeOf(answer)).error, /restarted or removed/);
    assert.deepEqual(
      (await Promise.all(queued.map(outcomeOf))).map(({ count, text }) => [count, text]),
      queued.map((_, index) => [index + 1, `${index}`]),
    );
  });

  test('a removal ends the run in progress and the queued one', async () => {
    const context = { context_id: await newContext() };
    const { answer } = await begin(sleepInPython, context);
    const queued = await call('POST', '/execute', { code: '1', ...context });
    await call('DELETE', `/contexts/${context.context_id}`);
    assert.match((await outcomeOf(answer)).error, /restarted or removed/);
    assert.equal((await outcomeOf(queued)).error, 'KernelError: The context was removed');
  });

  test('contexts have a limit', async () => {
    const { length } = await (await call('GET', '/contexts')).json();
    const made = await Promise.all(Array.from({ length: 32 - length }, () => newContext({ language: 'js' })));
    assert.match(await refusal(call('POST', '/contexts', {})), /^429 A sandbox may have 32 contexts/);
    for (const id of made) await call('DELETE', `/contexts/${id}`);
    assert.equal((await call('POST', '/contexts', { language: 'js' })).status, 200);
  });

  test('a server that is killed leaves no kernel', async () => {
    const { text: pid } = await run('process.pid', { language: 'js' });
    const isRunning = () => existsSync(`/proc/${pid}`) && readFileSync(`/proc/${pid}/cmdline`, 'utf8') !== '';
    assert.ok(isRunning());
    assert.equal((await server.kill()).stderr, '');
    await until('the kernel has gone', () => !isRunning());
  });
});
