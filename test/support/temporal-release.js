/** The releases of Temporal's server and UI that the deployment files name, built from their Go modules. */
import { cpSync, existsSync, readFileSync, renameSync } from 'node:fs';
import { join } from 'node:path';
import { parse } from 'yaml';
import { findOnPath } from '../../dist/host/find-on-path.js';
import { installFromCondaForge } from '../../dist/infra/setup/programs.js';
import { makeFolder, run } from '../../dist/infra/setup/steps.js';
import { inCache } from './long-tools.js';
import { repository } from './processes.js';

export const composeServices = parse(readFileSync(join(repository, 'infra/compose/compose.yaml'), 'utf8'), {
  merge: true,
}).services;
const tagOf = (service) => composeServices[service].image.split(':')[1];

export const temporalServerFolder = inCache(`temporal-server-${tagOf('temporal')}`);
export const temporalUiFolder = inCache(`temporal-ui-${tagOf('temporal-ui')}`);
export const withoutGo = "SKIPPED: Temporal's server is built with Go. Install it, or micromamba.";

/** `programs` and `files` give the name that each of the module's commands and paths gets in the folder. */
async function buildModule(target, module, version, programs, files) {
  if (existsSync(target)) return;
  if (!findOnPath('go') && !findOnPath('micromamba')) return console.error(`\n!!! ${withoutGo}\n`);
  if (!findOnPath('go')) await installFromCondaForge(inCache('go'), 'go-nocgo');
  await makeFolder(target, `Building ${module} ${version}`, async (folder) => {
    const go = (...args) =>
      run(['env', 'CGO_ENABLED=0', `GOBIN=${folder}`, findOnPath('go') ?? inCache('go/bin/go'), ...args]);
    for (const [command, name] of Object.entries(programs)) {
      await go('install', `${module}/${command}@v${version}`);
      renameSync(join(folder, command.split('/').at(-1)), join(folder, name));
    }
    const source = JSON.parse(await go('mod', 'download', '-json', `${module}@v${version}`)).Dir;
    for (const [path, name] of Object.entries(files)) {
      cpSync(join(source, path), join(folder, name), { recursive: true });
    }
    await run(['chmod', '-R', 'u+w', folder]);
  });
}

export const installTemporalServer = () =>
  buildModule(
    temporalServerFolder,
    'go.temporal.io/server',
    tagOf('temporal'),
    { 'cmd/server': 'temporal-server', 'cmd/tools/sql': 'temporal-sql-tool' },
    { schema: 'schema', 'docker/scripts/sh/entrypoint.sh': 'entrypoint.sh' },
  );

export const installTemporalUi = () =>
  buildModule(
    temporalUiFolder,
    'github.com/temporalio/ui-server/v2',
    tagOf('temporal-ui'),
    { 'cmd/server': 'ui-server' },
    { config: 'config' },
  );
