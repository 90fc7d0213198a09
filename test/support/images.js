/** Images made from nothing, byte by byte, and a real registry on loopback to serve them. */
import { execFileSync } from 'node:child_process';
import { createHash } from 'node:crypto';
import { mkdirSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { gzipSync } from 'node:zlib';
import { Header } from 'tar';
import { readConfig } from '../../dist/domain/process/config.js';
import { readStaticProgram } from '../../dist/host/templates/tools.js';
import { makeFolder, run } from '../../dist/infra/setup/steps.js';
import { freePorts } from './local.js';
import { Child } from './processes.js';
import { until } from './wait.js';

const unpackedRegistry = () => join(readConfig(process.env).cacheDir, 'docker-registry');

/** Unpacked and not installed, since the package would start a registry that listens to the network. */
export const installRegistry = () =>
  makeFolder(unpackedRegistry(), "Fetching Debian's docker-registry", async (into) => {
    const download = () => run(['apt-get', 'download', '-qq', 'docker-registry'], { cwd: into });
    await download().catch(() => run(['apt-get', 'update', '-qq'], { asRoot: true }).then(download));
    await run(['sh', '-c', 'dpkg-deb --extract *.deb . && rm *.deb'], { cwd: into });
  });

export const file = (path, content = '', more = {}) => ({
  path,
  type: 'File',
  content: Buffer.from(content),
  mode: 0o644,
  ...more,
});
export const folder = (path, more = {}) => ({ path, type: 'Directory', mode: 0o755, ...more });
export const symlink = (path, linkpath) => ({ path, type: 'SymbolicLink', linkpath, mode: 0o777 });
export const hardLink = (path, linkpath) => ({ path, type: 'Link', linkpath, mode: 0o644 });

/** Writes whatever it is given, which no archiver would. */
export function tarOf(entries) {
  const blocks = entries.flatMap(({ content = Buffer.of(), ...facts }) => {
    const header = new Header({ uid: 0, gid: 0, mtime: new Date(1e12), size: content.length, ...facts });
    if (header.encode()) throw new Error(`${facts.path} does not fit a plain header`);
    return [header.block, content, Buffer.alloc(-content.length & 511)];
  });
  return Buffer.concat([...blocks, Buffer.alloc(1024)]);
}

/** No bash, no libc, no init. Its profile replaces PATH, as Debian's and Alpine's do. */
export function busyboxLayer() {
  const applets =
    'sh cat ls id pwd stat env sleep touch mkdir readlink find sort wc seq date httpd wget nproc grep df head';
  return [
    ...['bin', 'etc'].map((path) => folder(path)),
    file('bin/busybox', readStaticProgram('busybox'), { mode: 0o755 }),
    ...applets.split(' ').map((name) => symlink(`bin/${name}`, 'busybox')),
    file('etc/passwd', 'root:x:0:0:root:/root:/bin/sh\napp:x:1000:1000::/srv:/bin/sh'),
    file('etc/group', 'root:x:0:\napp:x:1000:\n'),
    file('etc/profile', 'export PATH=/bin\nfor script in /etc/profile.d/*.sh; do . "$script"; done\n'),
  ];
}

/** Writes an OCI layout whose one image is tagged `latest`, and returns its path. */
export function writeLayout(path, layers, config = {}, architecture = 'amd64') {
  const digestOf = (data) => `sha256:${createHash('sha256').update(data).digest('hex')}`;
  const blob = (type, data) => {
    writeFileSync(join(path, 'blobs', digestOf(data).replace(':', '/')), data);
    return { mediaType: `application/vnd.oci.image.${type}`, digest: digestOf(data), size: Buffer.byteLength(data) };
  };
  mkdirSync(join(path, 'blobs/sha256'), { recursive: true });
  const tars = layers.map(tarOf);
  const rootfs = { type: 'layers', diff_ids: tars.map(digestOf) };
  const manifest = {
    schemaVersion: 2,
    config: blob('config.v1+json', JSON.stringify({ os: 'linux', architecture, config, rootfs })),
    layers: tars.map((tar) => blob('layer.v1.tar+gzip', gzipSync(tar, { level: 1 }))),
  };
  const annotations = { 'org.opencontainers.image.ref.name': 'latest' };
  const manifests = [{ ...blob('manifest.v1+json', JSON.stringify(manifest)), annotations }];
  writeFileSync(join(path, 'index.json'), JSON.stringify({ schemaVersion: 2, manifests }));
  writeFileSync(join(path, 'oci-layout'), '{"imageLayoutVersion":"1.0.0"}');
  return path;
}

/** Debian's docker-registry, which lets in only `login`. */
export class Registry {
  login = { username: 'builder', password: 'open-sesame-4711' };

  static async start(home) {
    const registry = new Registry();
    registry.address = `127.0.0.1:${await freePorts()}`;
    mkdirSync(home, { recursive: true });
    // bcrypt of the password, which is the only kind of hash that the registry takes.
    writeFileSync(join(home, 'htpasswd'), 'builder:$2y$04$coppicetestsaltcoppicev0vdDtAhWXrgscNMwpXwFbSLXsf.hvG\n');
    const config = {
      version: '0.1',
      storage: { filesystem: { rootdirectory: join(home, 'data') } },
      http: { addr: registry.address },
      auth: { htpasswd: { realm: 'test', path: join(home, 'htpasswd') } },
    };
    writeFileSync(join(home, 'config.yml'), JSON.stringify(config));
    registry.child = new Child([
      join(unpackedRegistry(), 'usr/bin/docker-registry'),
      'serve',
      join(home, 'config.yml'),
    ]);
    await until('the registry answers', async () => (await fetch(`http://${registry.address}/v2/`)).status === 401);
    return registry;
  }

  /** Returns the image's full name. */
  push(layout, name, ...flags) {
    const credentials = `--dest-creds=${this.login.username}:${this.login.password}`;
    const image = `${this.address}/${name}`;
    execFileSync('skopeo', [
      'copy',
      '--quiet',
      '--dest-tls-verify=false',
      credentials,
      ...flags,
      `oci:${layout}`,
      `docker://${image}`,
    ]);
    return image;
  }

  stop() {
    return this.child.kill();
  }
}
