import { rmSync } from 'node:fs';
import { join } from 'node:path';
import { freePorts } from './local.js';
import { Child, scratchFolder } from './processes.js';
import { awsVariables } from './s3-stand-in.js';
import { findMinio } from './tools.js';
import { until } from './wait.js';

/** A real MinIO, with no proxy before it, so that a client meets its way with connections. */
export async function startMinio() {
  const folder = scratchFolder();
  const address = `127.0.0.1:${await freePorts()}`;
  const server = new Child([findMinio(), 'server', '--quiet', '--address', address, join(folder, 'data')], {
    HOME: folder,
    MINIO_ROOT_USER: awsVariables.AWS_ACCESS_KEY_ID,
    MINIO_ROOT_PASSWORD: awsVariables.AWS_SECRET_ACCESS_KEY,
    MINIO_BROWSER: 'off',
    MINIO_UPDATE: 'off',
  });
  const stop = () => server.kill().then(() => rmSync(folder, { recursive: true }));
  try {
    await until('MinIO is ready', async () => (await fetch(`http://${address}/minio/health/cluster`)).ok);
  } catch (error) {
    await stop();
    throw new Error(server.stderr.slice(-3000), { cause: error });
  }
  const settings = {
    COPPICE_STORE: 's3://coppice/test',
    COPPICE_S3_ENDPOINT: `http://${address}`,
    COPPICE_S3_CREATE_BUCKET: 'true',
  };
  return { variables: { ...awsVariables, ...settings }, stop };
}
