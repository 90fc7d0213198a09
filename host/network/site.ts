/** The certificate authorities, proxies and package mirrors of the network that a host is in, as guests get them. */
import { X509Certificate } from 'node:crypto';
import { readFileSync } from 'node:fs';
import { rootCertificates } from 'node:tls';
import { ignore, within } from '../../domain/async.js';
import type { Config } from '../../domain/process/config.js';
import { CoppiceError, messageOf } from '../../domain/errors.js';
import { sha256 } from '../../domain/keys.js';
import { hiddenFolder, hostName, root } from '../guest/conventions.js';
import type { GuestFiles } from '../guest/files.js';

export const siteFolder = `${hiddenFolder}/site`;
const bundlePath = `${siteFolder}/ca.pem`;
const maxBundleBytes = 4 << 20;
const equipMs = 20_000;

/** Debian's and Alpine's, then Red Hat's. The system's own tools make each bundle anew from the folder beside it. */
const systemStores = [
  { bundle: '/etc/ssl/certs/ca-certificates.crt', folder: '/usr/local/share/ca-certificates', marker: '/etc' },
  {
    bundle: '/etc/pki/tls/certs/ca-bundle.crt',
    folder: '/etc/pki/ca-trust/source/anchors',
    marker: '/etc/pki/ca-trust',
  },
];

const bundleVariables = [
  'SSL_CERT_FILE',
  'PIP_CERT',
  'REQUESTS_CA_BUNDLE',
  'NODE_EXTRA_CA_CERTS',
  'GIT_SSL_CAINFO',
  'CARGO_HTTP_CAINFO',
  'CONDA_SSL_VERIFY',
];

/** Those that are not public already, so that a machine's whole bundle may be named. */
function readAuthorities(path: string): string[] {
  try {
    const blocks = readFileSync(path, 'utf8').match(/-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----/g);
    if (!blocks) throw new Error(`${path} holds no certificate in PEM form`);
    const normal = (block: string): string => new X509Certificate(block).toString();
    const known = new Set(rootCertificates.map(normal));
    return [...new Set(blocks.map(normal))].filter((certificate) => !known.has(certificate));
  } catch (error) {
    throw new CoppiceError('BadRequest', `Bad setting. COPPICE_GUEST_CA_FILE: ${messageOf(error)}`);
  }
}

/** One of Coppice's. Each host signs a certificate of its own with the same key, so `name` stands for them all. */
interface OwnAuthority {
  readonly name: string;
  readonly certificate: string;
}

export class Site {
  /** Beneath those of the image, the template and the task. */
  readonly variables: Record<string, string> = {};
  /** Changes when the settings do. */
  readonly digest: string;
  readonly #files = new Map<string, string>();
  /** In PEM form, and beyond the public ones. */
  readonly authorities: readonly string[];

  constructor(
    private readonly config: Partial<Config>,
    own?: OwnAuthority,
  ) {
    const { guestCaFile, guestProxy, guestNoProxy, guestAptProxy } = config;
    const aptSettings: string[] = [];
    const ofNetwork = guestCaFile === undefined ? [] : readAuthorities(guestCaFile);
    this.authorities = own ? [...ofNetwork, `${own.certificate}\n`] : ofNetwork;
    if (guestCaFile !== undefined || own) {
      this.#files.set(bundlePath, [...rootCertificates, ...this.authorities].join('\n'));
      this.#set(bundleVariables, bundlePath);
      this.#addFile('SYSTEM_WGETRC', 'wgetrc', `ca_certificate = ${bundlePath}\n`);
      aptSettings.push(`Acquire::https::CAInfo "${bundlePath}";`);
    }
    if (guestProxy !== undefined) {
      this.#set(['http_proxy', 'https_proxy', 'HTTP_PROXY', 'HTTPS_PROXY'], guestProxy);
      this.#set(
        ['no_proxy', 'NO_PROXY'],
        ['localhost', '127.0.0.1', '::1', hostName, guestNoProxy ?? []].flat().join(),
      );
    }
    if (guestAptProxy !== undefined) aptSettings.push(`Acquire::http::Proxy "${new URL(guestAptProxy).href}";`);
    if (aptSettings.length > 0) this.#addFile('APT_CONFIG', 'apt.conf', `${aptSettings.join('\n')}\n`);
    this.#set(['PIP_INDEX_URL', 'UV_DEFAULT_INDEX'], config.guestPipIndex);
    this.#set(['NPM_CONFIG_REGISTRY', 'YARN_NPM_REGISTRY_SERVER', 'COREPACK_NPM_REGISTRY'], config.guestNpmRegistry);
    this.#set(['GOPROXY'], config.guestGoProxy);
    // pip takes no index without TLS unless it is told to.
    if (config.guestPipIndex?.startsWith('http:')) this.#set(['PIP_TRUSTED_HOST'], new URL(config.guestPipIndex).host);
    const inputs = own ? [new Site(config).digest, own.name] : [this.variables, [...this.#files]];
    this.digest = sha256(JSON.stringify(inputs)).slice(0, 16);
  }

  withAuthority(own: OwnAuthority): Site {
    return new Site(this.config, own);
  }

  #set(names: readonly string[], value: string | undefined): void {
    if (value !== undefined) for (const name of names) this.variables[name] = value;
  }

  #addFile(variable: string, name: string, content: string): void {
    this.variables[variable] = `${siteFolder}/${name}`;
    this.#files.set(`${siteFolder}/${name}`, content);
  }

  /** Does `work` unless this guest has had it done under the same settings. */
  async #once(files: GuestFiles, marker: string, work: () => Promise<unknown>): Promise<void> {
    if (this.#files.size === 0 || String(await files.readSmall(marker, 100).catch(ignore)) === this.digest) return;
    await work();
    await files.write(marker, root, [Buffer.from(this.digest)]);
  }

  /** Leaves the disk alone, so that an image is the same wherever it is built. */
  equipBuild(files: GuestFiles): Promise<void> {
    // The marker is among the files, so a container that has them mounted counts as equipped.
    return this.#once(files, `${siteFolder}/digest`, async () => {
      for (const [path, content] of this.#files) await files.write(path, root, [Buffer.from(content)]);
    });
  }

  /** Also adds the authorities to the system's, for programs that get no variables, as under sudo. */
  async equipSandbox(files: GuestFiles): Promise<void> {
    const equipping = this.#once(files, `${hiddenFolder}/trusts-site`, async () => {
      await this.equipBuild(files);
      if (this.authorities.length > 0) await Promise.all(systemStores.map((store) => this.#trust(files, store)));
    });
    // A guest that has filled or broken its own disk must still start.
    if (this.#files.size > 0) await within(equipMs, 'Equipping the guest', equipping).catch(ignore);
  }

  async #trust(files: GuestFiles, { bundle, folder, marker }: (typeof systemStores)[number]): Promise<void> {
    if (!(await files.stat(marker).catch(ignore))) return;
    for (const certificate of this.authorities) {
      await files.write(`${folder}/site-${sha256(certificate).slice(0, 8)}.crt`, root, [Buffer.from(certificate)]);
    }
    const present = (await files.readSmall(bundle, maxBundleBytes).catch(ignore))?.toString();
    const missing = this.authorities.filter((certificate) => present?.includes(certificate) === false);
    if (missing.length > 0) await files.write(bundle, root, [Buffer.from([present, ...missing].join('\n'))]);
  }
}
