import { resolve } from 'node:path';
import { type Config, isBucket, required } from '../../domain/process/config.js';
import { CoppiceError } from '../../domain/errors.js';
import { counted } from './counted-store.js';
import { FolderStore } from './folder-store.js';
import type { ObjectStore } from './object-store.js';

export async function openStore(config: Config): Promise<ObjectStore> {
  const location = required(config, 'store');
  if (!isBucket(config)) return counted(new FolderStore(resolve(location)));
  const [, bucket, folder] = /^s3:\/\/([^/]+)\/*(.*?)\/*$/.exec(location) ?? [];
  if (bucket === undefined) {
    throw new CoppiceError('BadRequest', `COPPICE_STORE must be a folder or s3://bucket/prefix, not ${location}`);
  }
  // Loaded only when needed: the AWS SDK adds much to every start.
  const { S3Store } = await import('./s3-store.js');
  const { s3Region: region, s3Endpoint: endpoint, s3CreateBucket: createsBucket, timeScale } = config;
  const prefix = folder ? `${folder}/` : '';
  return counted(new S3Store({ bucket, prefix, region, endpoint, createsBucket, timeScale }));
}
