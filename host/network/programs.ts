import { closeSync, fstatSync, readSync, writeSync } from 'node:fs';
import { CoppiceError, messageOf } from '../../domain/errors.js';
import { addon } from '../../native/addon.js';
import { findOnPath } from '../find-on-path.js';
import { spawn } from '../spawn.js';

const maxRunMs = 120_000;
const maxOutputBytes = 16 << 20;
const maxCauseLength = 500;

function textIn(file: number): string {
  const data = Buffer.alloc(Math.min(maxOutputBytes, fstatSync(file).size));
  return data.toString('utf8', 0, readSync(file, data, 0, data.length, 0));
}

/** Runs `ip`, `nft` or the like, and returns its output. `network` is a descriptor of the namespace to run it in. */
export async function runProgram([name = '', ...args]: readonly string[], input = '', network?: number) {
  const files: number[] = [];
  const newFile = (): number => {
    const file = addon().createMemoryFile();
    files.push(file);
    return file;
  };
  try {
    const program = findOnPath(name);
    if (program === undefined) throw new Error(`${name} is not installed`);
    const streams = [newFile(), newFile(), newFile()] as const;
    const variables = { PATH: `${process.env.PATH ?? ''}:/usr/sbin:/sbin`, LC_ALL: 'C' };
    writeSync(streams[0], input, 0);
    const { pid, exit } = await spawn([program, ...args], {
      variables,
      folder: '/',
      streams,
      network,
    });
    const timer = setTimeout(() => process.kill(pid, 'SIGKILL'), maxRunMs);
    const status = await exit;
    clearTimeout(timer);
    if (status !== 0) throw new Error(textIn(streams[2]).trim() || `${name} failed, with wait status ${status}`);
    return textIn(streams[1]);
  } catch (error) {
    const cause = messageOf(error).slice(0, maxCauseLength);
    throw new CoppiceError('Unavailable', `The host cannot set up a network: ${cause}`);
  } finally {
    for (const file of files) closeSync(file);
  }
}
