/** What a build keeps in an image's /.coppice, so that it needs nothing of the image's own. */
import { readFileSync } from 'node:fs';
import { CoppiceError } from '../../domain/errors.js';
import { sha256 } from '../../domain/keys.js';
import { findOnPath } from '../find-on-path.js';

export const toolsFolder = '/.coppice';
const scriptsFolder = new URL('../../../host/templates/guest/', import.meta.url);

/** A dynamic program names its loader in its first page. */
export function findStaticProgram(name: string): string | undefined {
  const path = findOnPath(name);
  return path === undefined || readFileSync(path).subarray(0, 4096).includes('/ld-') ? undefined : path;
}

export function readStaticProgram(name: 'busybox' | 'bash-static'): Buffer {
  const path = findStaticProgram(name);
  if (path === undefined) {
    throw new CoppiceError('Unsupported', `The host has no static ${name}; run \`coppice setup\``);
  }
  return readFileSync(path);
}

export type Script = 'prepare.sh' | 'add-user.sh' | 'keep-path.sh' | 'copy.sh';

export const readScript = (name: string): Buffer => readFileSync(new URL(name, scriptsFolder));

export const readCopyScript = (name: 'copy.sh' | 'docker-copy.sh'): Buffer =>
  Buffer.concat([readScript('copy-functions.sh'), readScript(name)]);

/** By path under the tools folder. */
export const scripts = (): [string, Buffer][] => [
  ...['prepare.sh', 'add-user.sh', 'keep-path.sh'].map((name): [string, Buffer] => [name, readScript(name)]),
  ['copy.sh', readCopyScript('copy.sh')],
  ...['ss', 'pgrep', 'curl'].map((name): [string, Buffer] => [`ready/${name}`, readScript('ready-check.sh')]),
];

/** Part of the step cache's keys, so any change to those scripts has every template built again. */
export const scriptsVersion = (): string => sha256(Buffer.concat(scripts().map(([, content]) => content)));
