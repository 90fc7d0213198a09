/** A `Fleet`'s machine with KVM, where this one has none. Its `HostProcesses` run inside, and are called over a pipe. */
import { appendFileSync } from 'node:fs';
import { join } from 'node:path';
import { createInterface } from 'node:readline';
import { PassThrough } from 'node:stream';
import { deferred } from '../../dist/domain/async.js';
import { EmulatedHost } from './emulated-host.js';
import { HostProcesses } from './host-processes.js';
import { freePorts } from './local.js';
import { repository } from './processes.js';

const dataDir = '/run/scratch/data';
/** Its disk is in memory, like any other machine's. */
const memoryMb = 6144;
/** What the guests of a test are promised, of which they touch little. */
const hostMemoryMb = '16384';

export class EmulatedMachine {
  #answers = [];

  constructor(fleet, number, variables) {
    this.hostId = `host-${number}`;
    this.logFile = join(fleet.folder, `${this.hostId}.log`);
    const { COPPICE_VMM, COPPICE_FIRECRACKER, COPPICE_CACHE_DIR } = process.env;
    const machine = { COPPICE_VMM, COPPICE_FIRECRACKER, COPPICE_CACHE_DIR, COPPICE_HOST_MEMORY_MB: hostMemoryMb };
    this.variables = { ...machine, COPPICE_BASE_CPUS: '1', COPPICE_NETWORK_SLOTS: '2', ...variables };
  }

  async plugIn() {
    const port = await freePorts();
    this.host = await EmulatedHost.start(port, memoryMb);
    const flags = ['--listen', '0.0.0.0', '--host-port', port, '--host-url', `http://127.0.0.1:${port}`];
    const server = [process.execPath, join(repository, 'test/support/host-processes-server.js')];
    const lines = new PassThrough();
    createInterface(lines).on('line', (line) => {
      const { id, value, error } = JSON.parse(line);
      if (error) this.#answers[id].reject(new Error(error));
      else this.#answers[id].resolve(value);
    });
    const hear = ({ channel, data }) => void (channel === 'stdout' ? lines.write(data) : this.#log(data));
    this.server = await this.host.spawn(
      [...server, JSON.stringify([dataDir, this.hostId, flags, this.variables])],
      {},
      hear,
    );
    const failAll = (cause) =>
      this.#answers.forEach(({ reject }) => reject(new Error(`${this.hostId} is gone`, { cause })));
    this.server.exit.then(failAll, failAll);
    await this.mountDisk();
    const follow = 'mkdir -p "$1"; cd "$1"; touch "$2" "$3"; exec tail -qf "$2" "$3"';
    const logs = [`${dataDir}/logs`, `host-${this.hostId}.log`, `storage-${this.hostId}.log`];
    await this.host.spawn(logs, {}, ({ data }) => this.#log(data), follow);
  }

  #log(data) {
    appendFileSync(this.logFile, data);
  }

  async call(method, args) {
    const answer = deferred();
    await this.server.write(Buffer.from(`${JSON.stringify({ id: this.#answers.push(answer) - 1, method, args })}\n`));
    return answer.promise;
  }

  async setConnected(isConnected) {
    const drop = (hook, side) => `chain ${hook} { type filter hook ${hook} priority -500; ${side} "eth0" drop; }`;
    const cut = `table inet cable { ${drop('prerouting', 'iifname')}; ${drop('postrouting', 'oifname')}; }`;
    const status = await this.host.run(['nft', isConnected ? 'delete table inet cable' : cut], {}, ({ data }) =>
      this.#log(data),
    );
    if (status !== 0) throw new Error(`nft failed; see ${this.logFile}`);
  }

  async destroy() {
    await this.host?.stop();
  }
}

for (const method of Object.getOwnPropertyNames(HostProcesses.prototype).filter((name) => name !== 'constructor')) {
  EmulatedMachine.prototype[method] = function (...args) {
    return this.call(method, args);
  };
}
