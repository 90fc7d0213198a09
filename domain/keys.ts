import { createCipheriv, createDecipheriv, createHash, createHmac, randomBytes, timingSafeEqual } from 'node:crypto';
import { CoppiceError } from './errors.js';
import type { Sealed } from './templates/template.js';

const sealFormat = 'v1';
const nonceBytes = 12;
const tagBytes = 16;

export const sha256 = (data: string | Uint8Array): string => createHash('sha256').update(data).digest('hex');

/** 72 random bits, in the letters that E2B allows in a sandbox id. */
export const randomId = (): string => randomBytes(9).toString('hex');

export const sameSecret = (a: string, b: string): boolean =>
  timingSafeEqual(Buffer.from(sha256(a)), Buffer.from(sha256(b)));

export const uuidOf = (text: string): string =>
  sha256(text).replace(/^(.{8})(.{4})(.{3})(.{3})(.{12}).*/, '$1-$2-4$3-8$4-$5');

const derive = (secret: string, purpose: string, subject = ''): Buffer =>
  createHmac('sha256', secret).update(`${purpose}\0${subject}`).digest();

const digestBy = (secret: string, text: string): string => derive(secret, 'digest', text).toString('hex').slice(0, 20);
const fingerprintOf = (secret: string): string => derive(secret, 'fingerprint').toString('hex').slice(0, 16);

function open(secret: string, body: Buffer): Record<string, string> | undefined {
  try {
    const decipher = createDecipheriv('aes-256-gcm', derive(secret, 'seal'), body.subarray(0, nonceBytes), {
      authTagLength: tagBytes,
    });
    decipher.setAuthTag(body.subarray(-tagBytes));
    const text = Buffer.concat([decipher.update(body.subarray(nonceBytes, -tagBytes)), decipher.final()]);
    return JSON.parse(text.toString()) as Record<string, string>;
  } catch {
    return undefined;
  }
}

function bodyOf({ sealed }: Sealed): Buffer {
  const [format, encoded = ''] = sealed.split('.');
  if (format !== sealFormat) throw new CoppiceError('Corrupt', 'A sealed value has an unknown format');
  return Buffer.from(encoded, 'base64url');
}

/** Given only while the cluster's secret is being rotated. They are accepted, and nothing is made with them. */
export interface Rotation {
  readonly oldSecret?: string;
  readonly nextSecret?: string;
}

/** Everything that is derived from the cluster's secret. */
export class Keys {
  readonly #secret: string;
  readonly #accepted: readonly string[];
  /** Oldest first. They only open what is sealed, since histories cannot be rewritten. */
  #earlier: readonly string[];
  /** Why the store has yet to say whether there are earlier secrets. What may need them throws it meanwhile. */
  obstacle: Error | undefined;

  constructor(secret: string, { oldSecret, nextSecret }: Rotation = {}) {
    this.#secret = secret;
    this.#accepted = [secret, oldSecret ?? [], nextSecret ?? []].flat();
    this.#earlier = [oldSecret ?? []].flat();
  }

  /** For what a rotation must not change, such as ids, and what templates hold. */
  get #first(): string {
    if (this.obstacle) throw this.obstacle;
    return this.#earlier[0] ?? this.#secret;
  }

  /** Changes with the secret, and reveals nothing of it. */
  get fingerprint(): string {
    return fingerprintOf(this.#secret);
  }

  /** Nothing if the secret has never been rotated. */
  sealEarlierSecrets(): Sealed | undefined {
    return this.#earlier.length > 0 ? this.seal(Object.fromEntries(this.#earlier.entries())) : undefined;
  }

  learnEarlierSecrets(sealed: Sealed): void {
    this.#earlier = [...new Set([...Object.values(this.unseal(sealed)), ...this.#earlier])];
  }

  envdToken(sandboxId: string): string {
    return derive(this.#secret, 'envd', sandboxId).toString('hex');
  }

  trafficToken(sandboxId: string): string {
    return derive(this.#secret, 'traffic', sandboxId).toString('hex');
  }

  acceptedTokens(kind: 'envd' | 'traffic', sandboxId: string): string[] {
    return this.#accepted.map((secret) => derive(secret, kind, sandboxId).toString('hex'));
  }

  /** From the accepted secret that has that fingerprint, or else from the present one. */
  hostKey(hostId: string, fingerprint?: string): Buffer {
    const secret = this.#accepted.find((each) => fingerprintOf(each) === fingerprint) ?? this.#secret;
    return derive(secret, 'host', hostId);
  }

  pullAuthorityKey(): Buffer {
    return derive(this.#first, 'pulls');
  }

  headerAuthorityKey(): Buffer {
    return derive(this.#secret, 'headers');
  }

  /** Keyed, because a plain hash of a request would let a reader of histories guess the secrets in it. */
  digest(text: string): string {
    return digestBy(this.#first, text);
  }

  /** For a URL or a token that proves itself. */
  sign(purpose: string, parts: readonly string[]): string {
    return digestBy(this.#secret, `${purpose} ${JSON.stringify(parts)}`);
  }

  hasSigned(purpose: string, parts: readonly string[], signature: string): boolean {
    const text = `${purpose} ${JSON.stringify(parts)}`;
    return this.#accepted.some((secret) => sameSecret(signature, digestBy(secret, text)));
  }

  seal(variables: Readonly<Record<string, string>>): Sealed {
    const nonce = randomBytes(nonceBytes);
    const cipher = createCipheriv('aes-256-gcm', derive(this.#secret, 'seal'), nonce);
    const body = Buffer.concat([nonce, cipher.update(JSON.stringify(variables)), cipher.final(), cipher.getAuthTag()]);
    return { sealed: `${sealFormat}.${body.toString('base64url')}` };
  }

  unseal(sealed: Sealed): Record<string, string> {
    const body = bodyOf(sealed);
    for (const secret of [...this.#accepted, ...this.#earlier]) {
      const opened = open(secret, body);
      if (opened) return opened;
    }
    if (this.obstacle) throw this.obstacle;
    throw new CoppiceError('Corrupt', 'A sealed value does not open: is COPPICE_SECRET the one it was sealed with?');
  }

  /** Gives the very same value if it is sealed with the present secret. */
  reseal(sealed: Sealed): Sealed {
    return open(this.#secret, bodyOf(sealed)) ? sealed : this.seal(this.unseal(sealed));
  }
}
