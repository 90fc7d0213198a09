import { rmSync } from 'node:fs';
import { startMinio } from './minio.js';
import { scratchFolder } from './processes.js';
import { S3 } from './s3.js';
import { findMinio, findSeaweed, withoutMinio, withoutSeaweed } from './tools.js';

async function startFolder() {
  const folder = scratchFolder();
  return { variables: { COPPICE_STORE: folder }, stop: () => rmSync(folder, { recursive: true }) };
}

/** Every kind of store that is tested. `start` gives its `variables` and a way to `stop` it. */
export const storeKinds = [
  { kind: 'folder', start: startFolder },
  { kind: 'SeaweedFS', start: () => S3.start(), skip: !findSeaweed() && withoutSeaweed },
  { kind: 'MinIO', start: startMinio, skip: !findMinio() && withoutMinio },
];
