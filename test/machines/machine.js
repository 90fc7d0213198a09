/**
 * A fresh Debian 13 that systemd boots, in a container. It shares only the kernel, whose settings it cannot change,
 * and runs at full speed, where a guest that held Docker, Temporal and two hosts would have to emulate twice over.
 */
import assert from 'node:assert/strict';
import { execFileSync } from 'node:child_process';
import {
  chmodSync,
  copyFileSync,
  existsSync,
  mkdirSync,
  openSync,
  readFileSync,
  statSync,
  writeFileSync,
} from 'node:fs';
import { basename, join } from 'node:path';
import { findOnPath } from '../../dist/host/find-on-path.js';
import { networkVariables } from '../../dist/infra/setup/sudo.js';
import { copyCheckout, inCache } from '../support/long-tools.js';
import { Child, repository, runToEnd, scratchFolder } from '../support/processes.js';
import { until } from '../support/wait.js';
import { debianArchive } from './debian.js';

/** A web server on the machine, at an address that looks public. */
export const site = { address: '198.51.100.7', port: 8000, url: 'http://198.51.100.7:8000' };
export const user = 'lab';
export const checkout = `/home/${user}/coppice`;
/** Where the machine finds a folder of the cache. */
export const inTools = (path) => path.replace(inCache(), '/tools');

const capabilities = `CHOWN DAC_OVERRIDE DAC_READ_SEARCH FOWNER FSETID KILL SETGID SETUID SETPCAP LINUX_IMMUTABLE
  NET_BIND_SERVICE NET_BROADCAST NET_ADMIN NET_RAW IPC_LOCK IPC_OWNER SYS_CHROOT SYS_PTRACE SYS_ADMIN SYS_BOOT SYS_NICE
  SYS_TTY_CONFIG MKNOD LEASE AUDIT_WRITE SETFCAP BPF`
  .split(/\s+/)
  .map((name) => `CAP_${name}`);
const bundleFile = '/etc/ssl/certs/ca-certificates.crt';

function deviceOf(path) {
  const { rdev } = statSync(path);
  return { path, type: 'c', major: rdev >> 8, minor: rdev & 0xff, fileMode: 0o666 };
}

function containerOf(name) {
  const hasCgroupV1 = !existsSync('/sys/fs/cgroup/cgroup.controllers');
  const legacy = hasCgroupV1 ? ['systemd.unified_cgroup_hierarchy=0', 'SYSTEMD_CGROUP_ENABLE_LEGACY_FORCE=1'] : [];
  const mount = (destination, type, ...options) => ({ destination, type, source: type, options });
  const shown = (destination, source) => ({ destination, type: 'bind', source, options: ['bind', 'ro'] });
  return {
    ociVersion: '1.0.2',
    hostname: 'machine',
    root: { path: 'root' },
    process: {
      cwd: '/',
      user: { uid: 0, gid: 0 },
      args: ['/sbin/init', ...legacy],
      env: ['container=runc', 'PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin'],
      capabilities: { bounding: capabilities, effective: capabilities, permitted: capabilities },
    },
    mounts: [
      mount('/proc', 'proc'),
      mount('/dev', 'tmpfs', 'mode=755'),
      mount('/dev/pts', 'devpts', 'newinstance', 'ptmxmode=0666', 'mode=0620', 'gid=5'),
      mount('/dev/shm', 'tmpfs', 'mode=1777'),
      mount('/sys', 'sysfs', 'ro'),
      mount('/sys/fs/cgroup', 'cgroup'),
      // As systemd mounts it on a real machine.
      mount('/run', 'tmpfs', 'nosuid', 'nodev', 'noexec', 'mode=755'),
      shown('/tools', inCache()),
      shown('/outside', repository),
    ],
    linux: {
      cgroupsPath: name,
      namespaces: ['pid', 'mount', 'uts', 'ipc', 'network', 'cgroup'].map((type) => ({ type })),
      devices: ['/dev/fuse', '/dev/net/tun', '/dev/kvm'].filter(existsSync).map(deviceOf),
      resources: { devices: [{ allow: true, access: 'rwm' }] },
      readonlyPaths: ['/proc/sys/kernel', '/proc/sys/vm', '/proc/sys/fs', '/proc/sysrq-trigger'],
    },
  };
}

export class Machine {
  folder = scratchFolder();
  root = join(this.folder, 'root');
  #name = basename(this.folder);
  #runc = ['runc', '--root', join(this.folder, 'state')];
  #cable;

  /** It has Node of that major release, micromamba, and a user with sudo who has a copy of this checkout. */
  static async start(nodeMajor) {
    const machine = new Machine();
    await machine.#install(nodeMajor).catch(async (error) => {
      await machine.destroy();
      throw error;
    });
    return machine;
  }

  async #install(nodeMajor) {
    mkdirSync(this.root);
    execFileSync('tar', ['--extract', '--file', debianArchive('trixie'), '--directory', this.root]);
    writeFileSync(join(this.folder, 'config.json'), JSON.stringify(containerOf(this.#name)));
    this.write('/etc/hostname', 'machine\n');
    this.write('/etc/hosts', '127.0.0.1 localhost machine\n');
    this.write('/etc/resolv.conf', 'nameserver 10.0.2.3\n');
    this.write(`/etc/sudoers.d/${user}`, `${user} ALL=(ALL) NOPASSWD: ALL\n`);
    // The package mirrors may be behind a proxy that only this machine trusts.
    copyFileSync(bundleFile, join(this.root, 'usr/local/share/ca-certificates/outside.crt'));
    copyFileSync(findOnPath('micromamba'), join(this.root, 'usr/local/bin/micromamba'));
    // Node from conda-forge looks for its settings where it was installed, which may be in root's home.
    chmodSync(join(this.root, 'root'), 0o755);
    await copyCheckout(join(this.root, checkout));
    await this.boot();
    await this.plugIn();
    await this.asRoot(`update-ca-certificates 2>&1; useradd --shell /bin/bash ${user}; chown -R ${user}: /home/${user}
      ln -s /tools/node-${nodeMajor}/bin/{node,npm,npx} /usr/local/bin`);
  }

  write(path, text) {
    writeFileSync(join(this.root, path), text);
  }

  #control(...args) {
    return execFileSync(this.#runc[0], [...this.#runc.slice(1), ...args], { encoding: 'utf8' });
  }

  get #state() {
    return JSON.parse(this.#control('state', this.#name));
  }

  async boot() {
    const log = openSync(join(this.folder, 'console.log'), 'a');
    const start = ['run', '--detach', '--bundle', this.folder, this.#name];
    execFileSync(this.#runc[0], [...this.#runc.slice(1), ...start], { stdio: ['ignore', log, log] });
    const isUp = async () => /running|degraded/.test(await this.asRoot('systemctl is-system-running || true'));
    await until('systemd has booted', isUp).catch((cause) => {
      throw new Error(readFileSync(join(this.folder, 'console.log'), 'utf8'), { cause });
    });
    // systemd does this by itself, except in a container.
    await this.asRoot('mount --make-rshared /');
  }

  async reboot() {
    await this.unplug();
    await this.asRoot('systemctl poweroff --no-block').catch(() => {});
    await until('it is off', () => this.#state.status === 'stopped', 300_000);
    this.#control('delete', this.#name);
    await this.boot();
  }

  /** For installs. */
  async plugIn() {
    const flags = ['--configure', '--mtu=65520', '--disable-host-loopback'];
    this.#cable = await new Child(['slirp4netns', ...flags, this.#state.pid, 'tap0']).awaitOutput(/received tapfd/);
  }

  async unplug() {
    await this.#cable?.kill();
  }

  async serveSite() {
    execFileSync('nsenter', ['--net', '--target', this.#state.pid, 'ip', 'address', 'add', site.address, 'dev', 'lo']);
    await this.asRoot(`systemd-run node -e 'http.createServer((_, answer) => answer.end()).listen(${site.port})'`);
  }

  commandLine(who, script) {
    const variables = Object.entries({
      ...networkVariables(),
      NODE_EXTRA_CA_CERTS: bundleFile,
      E2B_DOMAIN: 'sandbox.invalid',
    });
    const shell = ['env', ...variables.map((pair) => pair.join('=')), 'bash', '-eo', 'pipefail', '-c', script];
    const login = who === 'root' ? [] : ['runuser', '--user', who, '--'];
    return [...this.#runc, 'exec', '--cwd', checkout, this.#name, ...login, ...shell];
  }

  async #run(who, script) {
    const { status, stdout, stderr } = await runToEnd(this.commandLine(who, script));
    assert.equal(status, 0, `${script}\n${(stdout + stderr).slice(-6000)}`);
    return stdout.trim();
  }

  /** These run a script in the checkout, and give its output. */
  asRoot(script) {
    return this.#run('root', script);
  }

  asUser(script) {
    return this.#run(user, script);
  }

  /** With KEEP_TEST_DATA set, it runs on for a look. */
  async destroy() {
    await this.unplug();
    if (process.env.KEEP_TEST_DATA) return console.error(`Kept: ${this.#runc.join(' ')} exec -t ${this.#name} bash`);
    await runToEnd([...this.#runc, 'delete', '--force', this.#name]);
    execFileSync('rm', ['-rf', '--one-file-system', this.folder]);
  }
}

export const forkExampleEnd = /All 7 have process \d+, its memory and the file, and each diverged alone/;
