/** Bodies for POST /coppice/v1/task-sets. */
import { basename, dirname } from 'node:path';
import { create } from 'tar';
import { file, tarOf } from './images.js';

const endBytes = 1024;

/** Each entry is `[path, content]`, or `[path, {type, linkpath}]`. */
export const archiveOf = (entries) =>
  tarOf(entries.map(([path, given]) => (typeof given === 'string' ? file(path, given) : file(path, '', given))));

export async function packSet(path, options = {}) {
  const first = archiveOf([['options.json', JSON.stringify(options)]]).subarray(0, -endBytes);
  const rest = create({ cwd: dirname(path), prefix: 'source', preservePaths: true }, [basename(path)]);
  return Buffer.concat([first, await rest.concat()]);
}
