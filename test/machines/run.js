/**
 * `npm run test:machines -- [files] [node's --test flags]`: Coppice installed and run on fresh machines. These tests
 * install packages, so they are not cut off from the network. Each machine has a namespace of its own.
 */
import { spawnSync } from 'node:child_process';
import { readdirSync } from 'node:fs';
import { join } from 'node:path';
import { findOnPath } from '../../dist/host/find-on-path.js';
import { installFromCondaForge } from '../../dist/infra/setup/programs.js';
import { ensurePackages, program } from '../../dist/infra/setup/system-packages.js';
import { becomeRoot } from '../support/isolate.js';
import { inCache } from '../support/long-tools.js';
import { installOwnTools } from '../support/own-tools.js';
import { repository } from '../support/processes.js';
import { installClusterTools } from '../support/tools.js';
import { installDebian } from './debian.js';

const flags = process.argv.slice(2).filter((argument) => argument.startsWith('-'));
const named = process.argv.slice(2).filter((argument) => !argument.startsWith('-'));
const folder = join(repository, 'test/machines');
const all = readdirSync(folder).flatMap((name) => (name.endsWith('.test.js') ? join(folder, name) : []));
const files = named.length > 0 ? named : all;

if (!findOnPath('micromamba')) throw new Error('Install micromamba: Node and SeaweedFS come from conda-forge.');
await installClusterTools();
await ensurePackages([program('runc'), program('slirp4netns'), program('git')]);
for (const major of [22, 24]) await installFromCondaForge(inCache(`node-${major}`), `nodejs=${major}`);
await installDebian('trixie');
await installOwnTools(files);
await becomeRoot();
const test = ['--test', '--test-reporter=spec', '--test-concurrency=1', ...flags, ...files];
process.exitCode = spawnSync(process.execPath, test, { stdio: 'inherit' }).status ?? 1;
