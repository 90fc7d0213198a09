import assert from 'node:assert/strict';
import { Sandbox, Volume } from 'e2b';
import { timeScale, until } from './wait.js';

// Should a call ever miss its options, it must still not reach E2B's cloud.
process.env.E2B_DOMAIN = 'sandbox.invalid';
for (const name of ['E2B_API_URL', 'E2B_SANDBOX_URL', 'E2B_VOLUME_API_URL', 'E2B_API_KEY', 'E2B_DEBUG']) {
  delete process.env[name];
}

export const hourMs = 3600_000;

/** One API server, through the E2B SDK and through plain HTTP. */
export class Client {
  constructor(url, apiKey) {
    this.url = url;
    this.options = {
      apiUrl: url,
      sandboxUrl: url,
      apiKey,
      domain: 'sandbox.invalid',
      requestTimeoutMs: 60_000 * timeScale,
    };
    this.variables = { E2B_API_URL: url, E2B_SANDBOX_URL: url, E2B_VOLUME_API_URL: url, E2B_API_KEY: apiKey };
  }

  create(options = {}, template = 'base') {
    return Sandbox.create(template, { timeoutMs: hourMs, ...this.options, ...options });
  }

  connect(sandboxId) {
    return Sandbox.connect(sandboxId, { timeoutMs: hourMs, ...this.options });
  }

  /** The SDK takes the address of a volume's content only from a variable, or with each call. */
  createVolume(name) {
    process.env.E2B_VOLUME_API_URL = this.url;
    return Volume.create(name, this.options);
  }

  /** Gives a client that has a key of the new team's. */
  async addTeam(name, limits = {}) {
    await this.call('POST', '/coppice/v1/teams', { name, ...limits });
    const { key, keyId } = await this.call('POST', '/coppice/v1/keys', { team: name });
    return Object.assign(new Client(this.url, key), { port: this.port, keyId });
  }

  async fork(sandbox, count = 1) {
    const children = await sandbox.fork({ count, timeoutMs: hourMs });
    for (const child of children) if (child instanceof Error) throw child;
    return children;
  }

  async request(method, path, body, headers = {}) {
    const response = await fetch(this.url + path, {
      method,
      headers: { 'x-api-key': this.options.apiKey, 'content-type': 'application/json', ...headers },
      body: typeof body === 'string' ? body : JSON.stringify(body),
    });
    const text = await response.text();
    return { status: response.status, headers: response.headers, body: text ? JSON.parse(text) : undefined };
  }

  /** Returns the body of a call that must succeed. */
  async call(method, path, body, headers) {
    const answer = await this.request(method, path, body, headers);
    assert.ok(answer.status < 300, `${method} ${path} gave ${answer.status}: ${answer.body?.message}`);
    return answer.body;
  }

  record({ sandboxId }, wait) {
    return this.call('GET', `/coppice/v1/sandboxes/${sandboxId}${wait ? `?wait=${wait}` : ''}`);
  }

  checkpoint({ sandboxId }, wait = 'durable') {
    return this.call('POST', `/coppice/v1/sandboxes/${sandboxId}/checkpoint?wait=${wait}`);
  }

  /** Gives the job once it has ended, whether or not it failed. */
  async collectGarbage() {
    await this.call('POST', '/coppice/v1/gc');
    return until('the collection ends', async () => {
      const job = await this.call('GET', '/coppice/v1/gc');
      return job.state !== 'running' && job;
    });
  }

  async killAll() {
    for (let listed; (listed = await this.call('GET', '/v2/sandboxes')).length > 0;) {
      await Promise.all(listed.map(({ sandboxID }) => this.request('DELETE', `/sandboxes/${sandboxID}`)));
    }
  }
}

export async function sh(sandbox, command, options) {
  return (await sandbox.commands.run(command, { timeoutMs: 120_000 * timeScale, ...options })).stdout.trim();
}

/** A process that keeps a sum in its memory alone. */
export async function startCounter(sandbox) {
  const script = 'sum=0; while read -r n; do sum=$((sum + n)); echo "$sum"; done';
  const handle = await sandbox.commands.run(script, { background: true, stdin: true, timeoutMs: 0 });
  await handle.disconnect();
  return handle.pid;
}

export async function addToCounter(sandbox, pid, amount) {
  let hear;
  const heard = new Promise((resolve) => (hear = resolve));
  const handle = await sandbox.commands.connect(pid, { onStdout: hear, timeoutMs: 60_000 * timeScale });
  await sandbox.commands.sendStdin(pid, `${amount}\n`);
  const sum = Number(await Promise.race([heard, handle.wait()]));
  await handle.disconnect();
  return sum;
}
