import { timeScale } from '../support/wait.js';
import { Tracked } from './model.js';

const maxSandboxes = 6;
/** One lives only in the guest's memory, and the other on its disk. */
const paths = ['/dev/shm/value', '/home/user/value'];

/** Random lifecycle calls, each checked against the model. Any call may fail; none may give a wrong answer. */
export class Workload {
  sandboxes = new Set();
  violations = [];
  counts = {
    operations: 0,
    acknowledged: 0,
    reads: 0,
    recoveriesSeen: 0,
    durableAcknowledged: 0,
    failedWithoutCheckpoint: 0,
  };
  #nextValue = 1;
  #calls = 0;

  constructor(fleet, random, log) {
    Object.assign(this, { fleet, random, log });
  }

  #pick(items) {
    return items[Math.floor(this.random() * items.length)];
  }

  /** Gives status 0 when there is no answer. */
  async #request(method, path, body, headers) {
    const api = this.#calls++ % 2 ? this.fleet : this.fleet.replica;
    return api.request(method, path, body, headers).catch(() => ({ status: 0 }));
  }

  /** As a careful client would: an unknown outcome is asked for again under the same key. */
  async #once(path, body) {
    const headers = { 'idempotency-key': `call-${this.#calls++}` };
    for (let attempt = 0; ; attempt++) {
      const answer = await this.#request('POST', path, body, headers);
      if ((answer.status !== 0 && answer.status !== 504) || attempt === 3) return answer;
    }
  }

  async #file({ sandboxId, token }, path, body) {
    const headers = {
      'e2b-sandbox-id': sandboxId,
      'x-access-token': token,
      'content-type': 'application/octet-stream',
    };
    const { url } = this.#calls++ % 2 ? this.fleet : this.fleet.replica;
    try {
      const response = await fetch(`${url}/files?path=${path}`, {
        method: body ? 'POST' : 'GET',
        headers,
        body,
        signal: AbortSignal.timeout(60_000 * timeScale),
      });
      const text = await response.text();
      return response.ok ? text : response.status === 404 ? 'none' : undefined;
    } catch {
      return undefined;
    }
  }

  #track({ sandboxID, envdAccessToken }, values, past) {
    this.sandboxes.add(Object.assign(new Tracked(sandboxID, values, past), { token: envdAccessToken }));
  }

  /** Also notices a sandbox that has ended, and judges whether it was allowed to. */
  async #record(tracked) {
    const { status, body } = await this.#request('GET', `/coppice/v1/sandboxes/${tracked.sandboxId}`);
    if (status !== 200) return undefined;
    if (body.state !== 'killed' && body.state !== 'failed') return body;
    this.sandboxes.delete(tracked);
    if (body.state === 'killed' ? !tracked.mayBeKilled : tracked.isDurable) {
      this.violations.push(`${tracked.sandboxId} is ${body.state}: ${body.reason}`);
    }
    if (body.state === 'failed') this.counts.failedWithoutCheckpoint++;
    return undefined;
  }

  async #connect(tracked) {
    return (await this.#request('POST', `/v2/sandboxes/${tracked.sandboxId}/connect`, { timeout: 86400 })).status < 300;
  }

  /** True if the sandbox's value is now known for certain. */
  async read(tracked) {
    const before = await this.#record(tracked);
    if (!before || (before.state === 'paused' && !(await this.#connect(tracked)))) return false;
    const values = await Promise.all(paths.map((path) => this.#file(tracked, path)));
    const after = await this.#record(tracked);
    if (!after || values.includes(undefined) || after.recoveryCount !== before.recoveryCount) return false;
    const fault = tracked.observe(values.join('/'), after.recoveryCount);
    if (fault) this.violations.push(fault);
    this.counts.reads++;
    this.counts.recoveriesSeen += after.recoveryCount - tracked.recoveryCount;
    tracked.recoveryCount = after.recoveryCount;
    return true;
  }

  async #write(tracked) {
    const next = String(this.#nextValue++);
    for (const [index, path] of paths.entries()) {
      const changed = (values, to) => [...values].map((value) => value.split('/').with(index, to).join('/'));
      // A write truncates first, and may land on a sandbox that has just been rolled back.
      const now = [...tracked.now];
      const past = [...tracked.past];
      for (const value of [...changed(now, next), ...changed(now, '')]) tracked.mayHold(value);
      const isWritten = (await this.#file(tracked, path, next)) !== undefined;
      if (!isWritten || (await this.#record(tracked))?.recoveryCount !== tracked.recoveryCount) {
        for (const value of [...changed(past, next), ...changed(past, '')]) tracked.past.add(value);
        return false;
      }
      tracked.now = new Set(changed(now, next));
    }
    return true;
  }

  /** What a copy made just now may hold. */
  async #copied(tracked) {
    const isUndisturbed = (await this.#record(tracked))?.recoveryCount === tracked.recoveryCount;
    return { isUndisturbed, values: [...(isUndisturbed ? tracked.now : tracked.past)] };
  }

  async #save(tracked, path) {
    const wait = this.#pick(['held', 'local', 'durable', 'durable']);
    const answer = path.endsWith('snapshots')
      ? await this.#once(`${path}?wait=${wait}`, {})
      : await this.#request('POST', `${path}?wait=${wait}`);
    if (answer.status >= 300 || answer.status === 0) return false;
    const { isUndisturbed, values } = await this.#copied(tracked);
    if (wait !== 'durable') return true;
    this.counts.durableAcknowledged++;
    if (isUndisturbed) tracked.madeDurable();
    if (answer.body?.snapshotID) tracked.snapshots.push({ ...answer.body, values });
    return true;
  }

  async #create(snapshot) {
    const { status, body } = await this.#once('/v2/sandboxes', {
      templateID: snapshot?.snapshotID ?? 'base',
      timeout: 86400,
    });
    if (status === 201) this.#track(body, snapshot?.values ?? ['none/none']);
    if (status === 404 || status === 410) this.violations.push(`a durable snapshot is gone: ${body.message}`);
    return status === 201;
  }

  async #fork(tracked) {
    const { status, body } = await this.#once(`/sandboxes/${tracked.sandboxId}/fork`, {
      count: this.#pick([1, 2]),
      timeout: 86400,
    });
    if (status !== 201) return false;
    const { values } = await this.#copied(tracked);
    for (const { sandbox } of body) if (sandbox) this.#track(sandbox, values);
    return true;
  }

  async #rollback(tracked) {
    const { snapshotID, values } = tracked.snapshots.at(-1);
    for (const value of values) tracked.mayHold(value);
    const { status } = await this.#request('POST', `/coppice/v1/sandboxes/${tracked.sandboxId}/rollback`, {
      snapshotID,
    });
    if (status === 200) tracked.now = new Set(values);
    // One that is still to take effect could undo any later write, so the sandbox is given up.
    else if (status === 0 || status === 504) await this.#kill(tracked);
    return status === 200;
  }

  async #kill(tracked) {
    tracked.mayBeKilled = true;
    this.sandboxes.delete(tracked);
    return (await this.#request('DELETE', `/sandboxes/${tracked.sandboxId}`)).status === 204;
  }

  #choose(tracked) {
    const hasRoom = this.sandboxes.size < maxSandboxes;
    if (!tracked) return ['create', () => this.#create()];
    const path = `/sandboxes/${tracked.sandboxId}`;
    const hasSnapshot = tracked.snapshots.length > 0;
    const choices = [
      [6, 'write', () => this.#write(tracked)],
      [3, 'pause', () => this.#save(tracked, `${path}/pause`)],
      [3, 'checkpoint', () => this.#save(tracked, `/coppice/v1${path}/checkpoint`)],
      [1, 'snapshot', () => this.#save(tracked, `${path}/snapshots`)],
      [2, 'timeout', async () => (await this.#request('POST', `${path}/timeout`, { timeout: 86400 })).status === 204],
      [hasRoom ? 3 : 0, 'fork', () => this.#fork(tracked)],
      [hasRoom ? 1 : 0, 'create', () => this.#create(tracked.snapshots.at(-1))],
      [hasSnapshot ? 2 : 0, 'rollback', () => this.#rollback(tracked)],
      [hasRoom ? 0 : 2, 'kill', () => this.#kill(tracked)],
    ];
    return this.#pick(choices.flatMap(([weight, ...choice]) => Array(weight).fill(choice)));
  }

  /** Returns false if nothing could be tried. */
  async step() {
    const tracked = this.#pick([...this.sandboxes].filter(({ isBusy }) => !isBusy));
    if (!tracked && this.sandboxes.size >= maxSandboxes) return false;
    if (tracked) tracked.isBusy = true;
    try {
      if (tracked && !(await this.read(tracked))) return false;
      const [name, operate] = this.#choose(tracked);
      const isAcknowledged = await operate();
      this.counts.operations++;
      if (isAcknowledged) this.counts.acknowledged++;
      this.log(`${name} ${tracked?.sandboxId ?? ''} ${isAcknowledged ? 'ok' : 'failed'} ${[...(tracked?.now ?? [])]}`);
      return true;
    } finally {
      if (tracked) tracked.isBusy = false;
    }
  }
}
