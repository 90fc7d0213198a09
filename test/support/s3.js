import { once } from 'node:events';
import { rmSync, writeFileSync } from 'node:fs';
import { Agent, createServer, request as send } from 'node:http';
import { join } from 'node:path';
import { CreateBucketCommand, PutObjectCommand, S3Client } from '@aws-sdk/client-s3';
import { freePorts } from './local.js';
import { Child, scratchFolder } from './processes.js';
import { s3Error } from './s3-stand-in.js';
import { findSeaweed } from './tools.js';
import { sleep, until } from './wait.js';

process.env.AWS_SDK_JS_NODE_VERSION_SUPPORT_WARNING_DISABLED = 'true';

const credentials = { accessKeyId: 'coppice-test', secretAccessKey: 'coppice-test-secret' };

/** A real SeaweedFS server, behind a proxy that counts bytes and can misbehave. */
export class S3 {
  /** `up`, `down` (connections are cut), `flaky` (half the calls get 500) or `slow`. */
  mode = 'up';
  /** Returns what a GET should be answered with instead. */
  tamper;
  /** Writes whose path holds this are denied, as by a bucket's policy. */
  denied;
  /** Writes whose path holds this are said to have succeeded, whatever their conditions. */
  unconditional;
  /** Every request waits this long, as for a store that is further away. */
  delayMs = 0;
  /** Sees each request as it arrives. */
  onRequest;
  bytes = { uploaded: 0, downloaded: 0 };

  static async start(address = '127.0.0.1') {
    const s3 = new S3();
    s3.folder = scratchFolder();
    const port = await freePorts(9);
    const { accessKeyId: accessKey, secretAccessKey: secretKey } = credentials;
    const identities = [
      { name: 'test', credentials: [{ accessKey, secretKey }], actions: ['Admin', 'Read', 'Write', 'List'] },
    ];
    writeFileSync(join(s3.folder, 's3.json'), JSON.stringify({ identities }));
    const ports = ['s3', 'master', 'volume', 'filer'].flatMap((name, i) => [
      `-${name}.port=${port + i}`,
      `-${name}.port.grpc=${port + 4 + i}`,
    ]);
    const flags = [
      '-ip=127.0.0.1',
      '-ip.bind=127.0.0.1',
      '-master.telemetry=false',
      '-s3.port.iceberg=0',
      '-master.volumeSizeLimitMB=1024',
      '-volume.max=32',
    ];
    const raft = ['-master.raftHashicorp', '-master.electionTimeout=200ms', '-master.heartbeatInterval=100ms'];
    s3.server = new Child(
      [findSeaweed(), 'server', '-dir=.', '-s3', '-s3.config=s3.json', ...ports, ...flags, ...raft],
      {},
      { cwd: s3.folder },
    );
    const client = new S3Client({
      endpoint: `http://127.0.0.1:${port}`,
      region: 'us-east-1',
      forcePathStyle: true,
      credentials,
    });
    try {
      await until('SeaweedFS takes a bucket', () => client.send(new CreateBucketCommand({ Bucket: 'coppice' })));
      // Its master makes the second object wait some seconds, while it warms up.
      for (const Key of ['first', 'second']) {
        await until('SeaweedFS takes an object', () =>
          client.send(new PutObjectCommand({ Bucket: 'coppice', Key, Body: Buffer.alloc(1 << 20) })),
        );
      }
    } catch (error) {
      await s3.stop();
      throw new Error(s3.server.stderr.slice(-3000), { cause: error });
    }
    s3.agent = new Agent({ keepAlive: true, timeout: 5000 });
    s3.proxy = createServer({ keepAliveTimeout: 600_000 }, (request, response) => s3.#forward(port, request, response));
    await once(s3.proxy.listen(port + 8, address), 'listening');
    s3.variables = {
      COPPICE_STORE: 's3://coppice/test',
      COPPICE_S3_ENDPOINT: `http://${address}:${port + 8}`,
      AWS_ACCESS_KEY_ID: accessKey,
      AWS_SECRET_ACCESS_KEY: secretKey,
      AWS_SDK_JS_NODE_VERSION_SUPPORT_WARNING_DISABLED: 'true',
      AWS_EC2_METADATA_DISABLED: 'true',
    };
    return s3;
  }

  async #forward(port, request, response) {
    this.onRequest?.(request);
    if (this.delayMs > 0) await sleep(this.delayMs);
    if (this.mode === 'down') return request.socket.destroy();
    if (this.mode === 'flaky' && Math.random() < 0.5) return response.writeHead(500, { connection: 'close' }).end();
    if (this.mode === 'slow') await sleep(700);
    if (request.method === 'PUT' && this.denied && request.url.includes(this.denied)) {
      const { status, body } = s3Error(403, 'AccessDenied', `No writes to ${this.denied}`);
      return request.resume().on('end', () => response.writeHead(status).end(body));
    }
    const isData = /\/(packs|tables|manifests)\//.test(request.url);
    if (isData && request.method === 'PUT') this.bytes.uploaded += Number(request.headers['content-length']);
    const outgoing = send({
      host: '127.0.0.1',
      port,
      agent: this.agent,
      method: request.method,
      path: request.url,
      headers: request.headers,
    });
    request.on('error', () => outgoing.destroy()).pipe(outgoing.on('error', () => response.destroy()));
    outgoing.on('response', async (answer) => {
      const body = Buffer.concat(await answer.toArray().catch(() => []));
      if (answer.statusCode === 412 && this.unconditional && request.url.includes(this.unconditional)) {
        return response.end();
      }
      if (isData && request.method === 'GET') this.bytes.downloaded += body.length;
      response.writeHead(answer.statusCode, answer.headers).end(this.tamper?.(request, body) ?? body);
    });
  }

  async stop() {
    this.proxy?.close().closeAllConnections();
    this.agent?.destroy();
    await this.server.kill();
    rmSync(this.folder, { recursive: true, force: true });
  }
}
