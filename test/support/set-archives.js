/** Bodies for POST /coppice/v1/task-sets. */
import { basename, dirname } from 'node:path';
import { create, Header, Pax } from 'tar';

const end = Buffer.alloc(1024);

/** Each entry is `[path, content]`, or `[path, {type, linkpath, mode}]`. */
export function archiveOf(entries) {
  const blocks = entries.flatMap(([path, given]) => {
    const isFile = typeof given === 'string';
    const content = Buffer.from(isFile ? given : '');
    const facts = isFile ? { type: 'File', mode: 0o644 } : { mode: 0o755, ...given };
    const header = new Header({ path, size: content.length, mtime: new Date(0), ...facts });
    const long = header.encode() ? [new Pax({ path, linkpath: facts.linkpath }).encode()] : [];
    return [...long, header.block, content, Buffer.alloc(-content.length & 511)];
  });
  return Buffer.concat([...blocks, end]);
}

export async function packSet(path, options = {}) {
  const first = archiveOf([['options.json', JSON.stringify(options)]]).subarray(0, -end.length);
  const rest = create({ cwd: dirname(path), prefix: 'source', preservePaths: true }, [basename(path)]);
  return Buffer.concat([first, await rest.concat()]);
}
