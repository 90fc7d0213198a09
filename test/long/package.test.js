import assert from 'node:assert/strict';
import { readFileSync, rmSync, writeFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { test } from 'node:test';
import { freePorts } from '../support/local.js';
import { findNode24, installedFrom } from '../support/long-tools.js';
import { Child, killEverythingIn, repository, runToEnd, scratchFolder } from '../support/processes.js';

const program = `import { Coppice, type Grade } from 'coppice';
const episode = await new Coppice().reset({ id: 'a', instruction: 'b', verify: 'true' });
const grade: Grade = await episode.grade();
// @ts-expect-error A step needs a command.
await (async () => episode.step(1))().catch(() => undefined);
console.log(grade.reward, (await episode.close()).state);
`;

for (const [source, node] of [
  ['tarball', process.execPath],
  ['git', findNode24()],
]) {
  const skip = !node && 'SKIPPED: Node 24 comes from conda-forge. Install micromamba.';
  test(
    `installed from its ${source}, on ${source === 'git' ? 'Node 24' : 'this Node'}, the package forks a sandbox`,
    { skip },
    async (t) => {
      const project = installedFrom(source);
      const dataDir = scratchFolder();
      const variables = { PATH: `${dirname(node)}:${process.env.PATH}`, COPPICE_DATA_DIR: dataDir };
      const coppice = join(project, 'node_modules/.bin/coppice');
      const awsCore = 'node_modules/@aws-sdk/core/package.json';
      assert.deepEqual(
        readFileSync(join(project, 'node_modules/coppice', awsCore)),
        readFileSync(join(repository, awsCore)),
      );
      const server = new Child([coppice, 'up', '--port', await freePorts(8)], variables, { cwd: '/' });
      t.after(async () => {
        await server.kill();
        await killEverythingIn(dataDir);
        rmSync(dataDir, { recursive: true });
      });
      await server.awaitOutput(/Ctrl-C pauses/, 600_000);
      const shell = async (script) => {
        const { status, stdout, stderr } = await runToEnd(['bash', '-ec', script, coppice], variables, {
          cwd: project,
        });
        assert.equal(status, 0, stdout + stderr);
        return stdout;
      };
      assert.equal(
        await shell(
          'id=$("$0" sandbox create); "$0" sandbox exec $id "echo kept > file"; "$0" sandbox exec $("$0" sandbox fork $id) cat file',
        ),
        'kept\n',
      );

      writeFileSync(join(project, 'use.ts'), program);
      await shell(
        `node ${repository}/node_modules/typescript/bin/tsc --strict --module nodenext --target es2023 --types node use.ts`,
      );
      assert.equal(
        await shell(
          'eval "$("$0" env)"; node use.js; curl --silent --fail --output /dev/null $E2B_API_URL/console/main.js',
        ),
        '1 closed\n',
      );
    },
  );
}
