import assert from 'node:assert/strict';
import { chmodSync, mkdirSync, readdirSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { test } from 'node:test';
import { pathToFileURL } from 'node:url';
import { readConfig } from '../../dist/domain/process/config.js';
import { repository, runToEnd, scratchFolder } from '../support/processes.js';

const secrets = {
  COPPICE_SECRET: `marked 'secret' "$(false)" \\ with\na second line`,
  COPPICE_API_KEY: `e2b_${'a'.repeat(40)},e2b_${'b'.repeat(40)}`,
  COPPICE_TEMPORAL_API_KEY: 'marked-temporal-key',
  AWS_SECRET_ACCESS_KEY: 'marked-aws-key',
  AWS_SESSION_TOKEN: 'marked-aws-token',
};
const proxy = 'http://user:marked-password@127.0.0.1:9';
const anySecret = /marked|e2b_[ab]/;

const dist = (path) => `(await import('${pathToFileURL(repository)}dist/${path}.js'))`;
const runScript = (script, variables) => runToEnd([process.execPath, '--input-type=module', '-e', script], variables);

/** Logs what sudo does: the command, and each variable that it is told to keep. It clears the rest. */
const sudo = `#!/bin/sh
log=$(dirname "$0")/sudo.log
echo "$*" >> "$log"
stat -c 'mode %a' "$TMPDIR"/* >> "$log"
[ ! -e "$(dirname "$0")/refuse" ] || exit 1
case $1 in --preserve-env=*)
  names=$(echo "\${1#*=}" | tr , ' ') && shift
  for name in $names; do
    printenv "$name" >> "$log" && set -- "$name=$(printenv "$name")" "$@"
  done
esac
exec env -i PATH="$PATH" HOME=/nonexistent "$@"
`;

function withSudo(t) {
  const home = scratchFolder();
  t.after(() => rmSync(home, { recursive: true }));
  for (const name of ['.aws', 'tmp']) mkdirSync(join(home, name));
  for (const name of ['.', 'tmp']) chmodSync(join(home, name), 0o777);
  writeFileSync(join(home, 'sudo'), sudo, { mode: 0o755 });
  const variables = { HOME: home, TMPDIR: join(home, 'tmp'), PATH: `${home}:${process.env.PATH}` };
  return {
    home,
    variables: { ...variables, ...secrets, https_proxy: proxy, NO_PROXY: 'near' },
    log: () => readFileSync(join(home, 'sudo.log'), 'utf8'),
  };
}

const rerun = (home) => {
  const report = `console.log(JSON.stringify({ ...process.env, left: fs.readdirSync('${home}/tmp') })); process.exit(7)`;
  const config = `${dist('domain/process/config')}.readConfig(process.env)`;
  return `await ${dist('cli/root')}.rerunAsRoot(${config}, ['-e', ${JSON.stringify(report)}])`;
};

test("root gets the settings, the proxies and the user's AWS files, and sudo's log gets no secret", async (t) => {
  const { home, variables, log } = withSudo(t);
  writeFileSync(join(home, '.aws/credentials'), '');
  const { status, stdout, stderr } = await runScript(rerun(home), variables);
  assert.equal(status, 7, stderr);
  assert.doesNotMatch(log(), anySecret);
  assert.match(log(), /^mode 600$/m);
  const got = JSON.parse(stdout);
  const files = { AWS_SHARED_CREDENTIALS_FILE: join(home, '.aws/credentials'), left: [] };
  assert.deepEqual(got, { ...got, ...secrets, ...files, https_proxy: proxy, NO_PROXY: 'near' });
});

test('a sudo that refuses leaves no file of secrets behind', async (t) => {
  const { home, variables, log } = withSudo(t);
  writeFileSync(join(home, 'refuse'), '');
  assert.equal((await runScript(rerun(home), variables)).status, 1);
  assert.deepEqual([/^mode 600$/m.test(log()), readdirSync(join(home, 'tmp'))], [true, []]);
});

test("a step of set-up gets the proxy and no secret, and neither sudo's log nor its failure shows the password", async (t) => {
  const { variables, log } = withSudo(t);
  const script = `const { run } = ${dist('infra/setup/steps')};
    process.setuid(65534);
    console.log(JSON.stringify([String(await run(['env'])), String(await run(['env'], { asRoot: true }))]));
    await run(['sh', '-c', 'echo "no way through $https_proxy" >&2; false'], { asRoot: true });`;
  const { stdout, stderr } = await runScript(script, variables);
  assert.doesNotMatch(log() + stderr, anySecret);
  assert.match(stderr, /no way through http:\/\/\[hidden]@127.0.0.1:9/);
  for (const environment of JSON.parse(stdout)) {
    assert.ok(environment.includes(`https_proxy=${proxy}\n`));
    assert.doesNotMatch(environment.replace(proxy, ''), anySecret);
  }
});

test("a log hides secrets, whether from variables or from a file, and URLs' logins, and stays JSON", async () => {
  const { COPPICE_SECRET, ...variables } = secrets;
  const script = `${dist('domain/process/config')}.readConfig(${JSON.stringify({ COPPICE_SECRET })});
    const values = ${JSON.stringify([...Object.values(secrets), `e2b_${'b'.repeat(40)}`, proxy])};
    const log = ${dist('domain/process/log')}.createLogger('test', 'info');
    log.error({ err: new Error(values.join(' ')), nested: { values }, image: 'docker://host/name@sha256:1' }, values[0]);`;
  const { stderr } = await runScript(script, variables);
  assert.doesNotMatch(stderr, anySecret);
  const { msg, image } = JSON.parse(stderr);
  assert.deepEqual([msg, image], ['[hidden]', 'docker://host/name@sha256:1']);
});

test('an address with a login in it is refused, and not repeated', () => {
  for (const [name, value] of [
    ['COPPICE_STORE', 's3://key:marked/secret@bucket/prefix'],
    ['COPPICE_S3_ENDPOINT', proxy],
    ['COPPICE_HOST_URL', proxy],
    ['COPPICE_TEMPORAL_ADDRESS', 'user:marked@127.0.0.1:7233'],
  ]) {
    assert.throws(() => readConfig({ [name]: value }), {
      message: `Bad setting. ${name}: must not hold a user name or a password`,
    });
  }
  for (const store of ['/home/a@b/store', 's3://bucket/a@b']) {
    assert.equal(readConfig({ COPPICE_STORE: store }).store, store);
  }
});
