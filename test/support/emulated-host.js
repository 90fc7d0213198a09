/**
 * QEMU emulates AMD's virtualisation extensions, so a guest of it is a Linux host with a working /dev/kvm.
 * This machine's files are its root, read-only. What runs there is evidence of correctness, never of speed.
 */
import { execFileSync } from 'node:child_process';
import { existsSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import { within } from '../../dist/domain/async.js';
import { readConfig } from '../../dist/domain/process/config.js';
import { Guest } from '../../dist/host/guest/guest.js';
import { findOnPath } from '../../dist/host/find-on-path.js';
import { connectTo } from '../../dist/host/vmm/jail.js';
import { emulationKernelArguments, qemuProgram } from '../../dist/host/vmm/qemu.js';
import { guestFiles } from '../../dist/infra/setup/guest-files.js';
import { buildInitramfs } from '../../dist/infra/setup/guest.js';
import { Child, repository, scratchFolder } from './processes.js';
import { until } from './wait.js';

const modules = [
  ...['virtio_pci', 'virtio_blk', 'virtio_net', 'virtio_console', 'virtiofs', 'kvm_amd', 'tun', 'veth'],
  ...['nf_tables', 'nft_chain_nat', 'nft_masq', 'nft_nat', 'nft_redir', 'nft_ct', 'nft_reject_inet', 'nft_fib_inet'],
  ...['nft_limit', 'nft_connlimit', 'sch_tbf', 'loop'],
];
/** Where the emulated host finds this machine's loopback. */
export const outsideAddress = '10.0.2.2';
export const emulatedTimeScale = '15';
const prepare = `set -e; mkdir /run/scratch; mount /dev/vda /run/scratch
if [ -e /sys/class/net/eth0 ]; then
  ip address add 10.0.2.15/24 dev eth0; ip link set eth0 up; ip route add default via ${outsideAddress}
fi
exec "$@"`;

function startFileServer(socket) {
  const program = ['/usr/libexec/virtiofsd', '/usr/lib/qemu/virtiofsd'].find(existsSync);
  if (!program) throw new Error('virtiofsd is missing: install the package virtiofsd');
  return new Child([
    program,
    `--socket-path=${socket}`,
    '-o',
    'source=/',
    '-o',
    'cache=always',
    '-o',
    'sandbox=chroot',
  ]);
}

async function startQemu(folder, files, forwardedPort, memoryMb) {
  const append = [
    ...[
      'console=ttyS0',
      'quiet',
      'panic=-1',
      'init_on_alloc=0',
      'nowatchdog',
      'net.ifnames=0',
      ...(await emulationKernelArguments()),
    ],
    ...['coppice_root=host', 'coppice_root_type=virtiofs', 'coppice_root_read_only=1'],
  ];
  const options = [
    [
      '-M',
      'q35,memory-backend=ram',
      '-accel',
      'tcg,thread=single',
      '-cpu',
      'max,-la57',
      '-smp',
      '1',
      '-m',
      `${memoryMb}M`,
    ],
    ['-nodefaults', '-no-reboot', '-display', 'none', '-serial', 'stdio'],
    ['-object', `memory-backend-memfd,id=ram,size=${memoryMb}M,share=on`],
    ['-chardev', 'socket,id=files,path=files', '-device', 'vhost-user-fs-pci,chardev=files,tag=host'],
    ['-drive', 'if=virtio,format=raw,cache=unsafe,discard=unmap,file=scratch'],
    ['-chardev', 'socket,id=link,path=link,server=on,wait=off'],
    ['-device', 'virtio-serial-pci', '-device', 'virtserialport,chardev=link,nr=1'],
    ...(forwardedPort
      ? [['-nic', `user,model=virtio-net-pci,ipv6=off,hostfwd=tcp:127.0.0.1:${forwardedPort}-:${forwardedPort}`]]
      : []),
    [
      '-kernel',
      files.kernel,
      '-initrd',
      await buildInitramfs(files.modules, modules, folder),
      '-append',
      append.join(' '),
    ],
  ];
  return new Child([qemuProgram, ...options.flat()], {}, { cwd: folder });
}

export class EmulatedHost {
  #folder = scratchFolder();
  #children = [];
  #nudges;
  guest = new Guest('emulated');

  /** With `forwardedPort` it has a network: that port of this machine's loopback leads to the same port inside. */
  static async start(forwardedPort, memoryMb = 4096) {
    const host = new EmulatedHost();
    await host.#boot(forwardedPort, memoryMb).catch(async (error) => {
      await host.stop();
      throw error;
    });
    return host;
  }

  async #boot(forwardedPort, memoryMb) {
    const folder = this.#folder;
    execFileSync(findOnPath('mke2fs'), ['-q', '-t', 'ext4', '-O', '^has_journal', join(folder, 'scratch'), '32G']);
    this.#children.push(startFileServer(join(folder, 'files')));
    await until('virtiofsd listens', () => existsSync(join(folder, 'files')));
    const files = guestFiles({ cacheDir: readConfig(process.env).cacheDir });
    const qemu = await startQemu(folder, files, forwardedPort, memoryMb);
    this.#children.push(qemu);
    void qemu.closed.then(({ stdout, stderr }) =>
      this.guest.close(new Error(`The emulated host stopped:\n${stdout}${stderr}`)),
    );
    this.guest.attach({
      connect: (signal) => connectTo(join(folder, 'link'), signal),
      shouldRetry: () => !qemu.hasExited,
    });
    await within(180_000, 'Booting the emulated host', this.guest.ready);
    await this.run(['true'], {}, () => {}, prepare);
    // Emulated nesting can stall this whole machine, timers included, until an interrupt comes from outside.
    this.#nudges = setInterval(() => this.guest.files.diskUsage().catch(() => {}), 2000).unref();
  }

  /** Runs a command in the repository, and returns its exit status. */
  async run(...launch) {
    return (await (await this.spawn(...launch)).exit).code;
  }

  async spawn(command, variables, onOutput, script = 'exec "$@"') {
    const machine = {
      HOME: '/run/scratch',
      TMPDIR: '/run/scratch',
      COPPICE_TIME_SCALE: emulatedTimeScale,
      COPPICE_BASE_CPUS: '1',
      COPPICE_NETWORK_SLOTS: '2',
    };
    const launch = {
      cmd: '/bin/sh',
      args: ['-c', script, 'sh', ...command.map(String)],
      envs: { ...machine, ...variables },
      environment: { PATH: `${process.env.PATH}:/usr/sbin:/sbin` },
      user: 'root',
      directory: repository,
      stdin: true,
      timeoutMs: 0,
    };
    return (await this.guest.commands.start(launch, onOutput)).command;
  }

  async stop() {
    clearInterval(this.#nudges);
    this.guest.close(new Error('The run is over'));
    for (const child of this.#children.reverse()) await child.kill();
    rmSync(this.#folder, { recursive: true, force: true });
  }
}
