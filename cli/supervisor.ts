import { type ChildProcess, spawn } from 'node:child_process';
import {
  closeSync,
  copyFileSync,
  existsSync,
  mkdirSync,
  openSync,
  readFileSync,
  rmSync,
  statSync,
  truncateSync,
  writeFileSync,
} from 'node:fs';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { backoffMs, ignore } from '../domain/async.js';
import { withoutSecrets } from '../domain/process/secrets.js';
import { statOf } from '../domain/process/stat.js';

const pollMs = 100;
const maxLogBytes = 64 << 20;
const stableAfterMs = 10_000;
const stopWaitMs = 10_000;
/** A service runs only once its pid is on file. Or a supervisor that was killed just then would leave one that no other finds. */
const gate = 'read -r _ && exec "$@" < /dev/null';

export interface Service {
  readonly name: string;
  readonly command: readonly [string, ...string[]];
  /** A service with none is not one of Coppice's own, and inherits no secret. */
  readonly variables?: Readonly<Record<string, string>>;
  /** If an earlier supervisor left it running, it is kept. Anything else is replaced. */
  readonly adopt?: boolean;
}

/** A pid with its start time names one process for good. */
function identityOf(pid: number): string | undefined {
  try {
    const fields = statOf(pid);
    const boot = readFileSync('/proc/sys/kernel/random/boot_id', 'utf8').trim();
    return fields[0] === 'Z' && fields[17] === '1' ? undefined : `${pid} ${fields[19] ?? ''} ${boot}`;
  } catch {
    return undefined;
  }
}

interface Supervised {
  readonly service: Service;
  identity?: string;
  isWanted: boolean;
  quickDeaths: number;
}

const isAlive = ({ identity }: Supervised): boolean =>
  identity !== undefined && identityOf(parseInt(identity)) === identity;

/** Keeps processes running. Each has a session of its own, so that Ctrl-C reaches only the supervisor. */
export class Supervisor {
  readonly #all = new Map<string, Supervised>();

  constructor(private readonly dataDir: string) {
    for (const folder of ['logs', 'pids']) mkdirSync(join(dataDir, folder), { recursive: true });
  }

  logFile(name: string): string {
    return join(this.dataDir, 'logs', `${name}.log`);
  }

  #pidFile(name: string): string {
    return join(this.dataDir, 'pids', name);
  }

  /** Ends what an earlier supervisor left of the service, unless that is to be adopted. */
  async add(service: Service): Promise<void> {
    const pidFile = this.#pidFile(service.name);
    const identity = existsSync(pidFile) ? readFileSync(pidFile, 'utf8') : undefined;
    const supervised = { service, identity, isWanted: false, quickDeaths: 0 };
    this.#all.set(service.name, supervised);
    if (!service.adopt) await this.#end(supervised);
  }

  start(...names: string[]): void {
    for (const supervised of names.flatMap((name) => this.#all.get(name) ?? [])) {
      supervised.isWanted = true;
      void this.#keepAlive(supervised);
    }
  }

  /** A service that keeps dying soon after it starts. */
  findFailing(): string | undefined {
    return [...this.#all.values()].find(({ quickDeaths }) => quickDeaths >= 3)?.service.name;
  }

  async #keepAlive(supervised: Supervised): Promise<void> {
    const { name } = supervised.service;
    const isWanted = (): boolean => supervised.isWanted;
    while (isWanted()) {
      const startedAt = Date.now();
      try {
        if (!isAlive(supervised)) this.#spawn(supervised);
      } catch (error) {
        console.error(`Cannot start ${name}: ${String(error)}`);
      }
      for (let polls = 0; isWanted() && isAlive(supervised); polls++) {
        if (polls % 100 === 0) this.#rotateLog(name);
        await sleep(pollMs);
      }
      if (!isWanted()) return;
      supervised.quickDeaths = Date.now() - startedAt < stableAfterMs ? supervised.quickDeaths + 1 : 0;
      console.error(`${name} died and is being restarted; its log is ${this.logFile(name)}`);
      await sleep(backoffMs(supervised.quickDeaths, 25, 1000));
    }
  }

  #spawn(supervised: Supervised): void {
    const { name, command, variables } = supervised.service;
    const log = openSync(this.logFile(name), 'a', 0o600);
    let child: ChildProcess | undefined;
    try {
      const env = variables ? { ...process.env, ...variables } : withoutSecrets(process.env);
      child = spawn('/bin/sh', ['-c', gate, 'sh', ...command], {
        cwd: '/',
        env,
        detached: true,
        stdio: ['pipe', log, log],
      });
      child.on('error', ignore).unref();
      supervised.identity = child.pid === undefined ? undefined : identityOf(child.pid);
      writeFileSync(this.#pidFile(name), supervised.identity ?? '');
      child.stdin?.write('\n');
    } finally {
      child?.stdin?.on('error', ignore).end();
      closeSync(log);
    }
  }

  #rotateLog(name: string): void {
    try {
      if (statSync(this.logFile(name)).size < maxLogBytes) return;
      copyFileSync(this.logFile(name), `${this.logFile(name)}.1`);
      truncateSync(this.logFile(name));
    } catch {
      // A log that was removed, or a full disk, is no reason to stop supervising.
    }
  }

  async #end(supervised: Supervised): Promise<void> {
    const deadline = Date.now() + stopWaitMs;
    try {
      // Every service is built to be killed, and none has anything to finish.
      if (isAlive(supervised)) process.kill(parseInt(supervised.identity ?? ''), 'SIGKILL');
    } catch {
      // It has just exited.
    }
    while (isAlive(supervised) && Date.now() < deadline) await sleep(10);
    rmSync(this.#pidFile(supervised.service.name), { force: true });
  }

  async stop(shouldStop: (service: Service) => boolean): Promise<void> {
    const all = [...this.#all.values()];
    for (const supervised of all) supervised.isWanted = false;
    await Promise.all(all.filter(({ service }) => shouldStop(service)).map((supervised) => this.#end(supervised)));
  }
}
