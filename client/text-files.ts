import { readFileSync } from 'node:fs';
import { requireFile } from './file-kinds.js';

/** As editors save them: UTF-8 or UTF-16, with or without a byte order mark, and with any line ends. It may be a pipe. */
export function readNamedText(path: string): string {
  const bytes = readFileSync(path);
  const encoding = { fffe: 'utf-16le', feff: 'utf-16be' }[bytes.toString('hex', 0, 2)] ?? 'utf-8';
  try {
    return new TextDecoder(encoding, { fatal: true }).decode(bytes).replace(/\r\n?/g, '\n');
  } catch {
    throw new Error(`${path} is not UTF-8; save it as that`);
  }
}

/** For a file that was found in a folder. */
export function readText(path: string): string {
  requireFile(path);
  return readNamedText(path);
}
