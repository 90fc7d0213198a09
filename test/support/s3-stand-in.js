import { once } from 'node:events';
import { createServer } from 'node:http';
import { readConfig } from '../../dist/domain/process/config.js';
import { sha256 } from '../../dist/domain/keys.js';
import { openStore } from '../../dist/storage/stores/open-store.js';

/** Made-up credentials, with nothing of the developer's, and no way to an instance's metadata. */
export const awsVariables = {
  AWS_ACCESS_KEY_ID: 'stand-in',
  AWS_SECRET_ACCESS_KEY: 'stand-in-secret',
  AWS_CONFIG_FILE: '/nonexistent',
  AWS_SHARED_CREDENTIALS_FILE: '/nonexistent',
  AWS_EC2_METADATA_DISABLED: 'true',
  AWS_SDK_JS_NODE_VERSION_SUPPORT_WARNING_DISABLED: 'true',
};

export const s3Error = (status, code, message = code) => ({
  status,
  body: `<Error><Code>${code}</Code><Message>${message}</Message></Error>`,
});

/** An S3 server in memory, for the habits of servers that a test cannot run. */
export class S3StandIn {
  objects = new Map();
  /** The headers of each request. */
  heard = [];
  /** Whether an `If-Match` passes. */
  matches = (given, object) => given === `"${object?.tag}"`;
  /** May answer in its own way, or with nothing, which drops the connection. */
  intercept = (request, answerAsUsual) => answerAsUsual();

  static async start(t) {
    const s3 = new S3StandIn();
    const server = createServer(async (request, response) => {
      s3.heard.push(request.headers);
      const body = Buffer.concat(await request.toArray().catch(() => []));
      const answer = await s3.intercept(request, () => s3.#answer(request, body));
      if (answer) response.writeHead(answer.status, answer.headers).end(answer.body);
      else request.socket.destroy();
    });
    await once(server.listen({ port: 0, host: '127.0.0.1', backlog: 1024 }), 'listening');
    t.after(() => server.close().closeAllConnections());
    s3.settings = { COPPICE_STORE: 's3://bucket', COPPICE_S3_ENDPOINT: `http://127.0.0.1:${server.address().port}` };
    return s3;
  }

  /** Replaces the AWS variables of this process. */
  open(variables = {}) {
    for (const name of Object.keys(process.env)) if (name.startsWith('AWS_')) delete process.env[name];
    const aws = Object.entries({ ...awsVariables, ...variables }).filter(([name]) => name.startsWith('AWS_'));
    Object.assign(process.env, Object.fromEntries(aws));
    return openStore(readConfig({ ...awsVariables, ...variables, ...this.settings }));
  }

  #answer({ method, url, headers }, body) {
    const key = url.replace(/^\/bucket\/|\?.*/g, '');
    const object = this.objects.get(key);
    if (method === 'DELETE') {
      this.objects.delete(key);
      return { status: 204 };
    }
    if (method !== 'PUT') {
      if (!object) return s3Error(404, 'NoSuchKey');
      return { status: 200, headers: { etag: `"${object.tag}"`, ...object.metadata }, body: object.body };
    }
    if ((headers['if-none-match'] && object) || (headers['if-match'] && !this.matches(headers['if-match'], object))) {
      return s3Error(412, 'PreconditionFailed');
    }
    const metadata = Object.fromEntries(Object.entries(headers).filter(([name]) => name.startsWith('x-amz-meta-')));
    this.objects.set(key, { body, metadata, tag: sha256(body) });
    return { status: 200 };
  }
}
