import { timingSafeEqual } from 'node:crypto';
import { setImmediate as nextTurn } from 'node:timers/promises';
import { Mutex } from 'async-mutex';
import { fileSignature } from '../domain/http/envd.js';
import { CoppiceError } from '../domain/errors.js';
import type { Keys } from '../domain/keys.js';
import { limits } from '../domain/limits.js';
import type { SandboxRecord } from '../domain/sandbox/sandbox.js';
import { hasEnded } from '../domain/sandbox/states.js';
import type { SandboxIndex } from './sandbox-index.js';

const signaturePattern = /^v1_[A-Za-z0-9+/]{43}$/;
/** About a millisecond of hashing. */
const sandboxesPerSlice = 64;

/**
 * A signed URL on a shared origin does not name its sandbox, so each sandbox's signature has to be tried. Anyone can
 * ask for that, with no key, so it takes a bounded share of the event loop.
 */
export class Signers {
  readonly #turn = new Mutex();
  #callers = 0;

  constructor(
    private readonly index: Pick<SandboxIndex, 'known' | 'live'>,
    private readonly keys: Keys,
  ) {}

  async find(query: URLSearchParams, method: string | undefined): Promise<string | undefined> {
    const signature = query.get('signature') ?? '';
    const expiry = query.get('signature_expiration');
    if (!signaturePattern.test(signature)) return undefined;
    if (expiry && !(Number(expiry) >= Date.now() / 1000)) {
      throw new CoppiceError('Unauthorized', 'signature is already expired');
    }
    if (this.#callers >= limits.signedUrlsWaiting) {
      throw new CoppiceError(
        'Busy',
        `${limits.signedUrlsWaiting} signed URLs that name no sandbox are already waiting`,
      );
    }

    const given = Buffer.from(signature);
    const operation = method === 'GET' ? 'read' : 'write';
    const isSigner = (id: string): boolean =>
      timingSafeEqual(given, Buffer.from(fileSignature(query, operation, this.keys.envdToken(id))));
    const tried = new Set<string>();
    this.#callers++;
    try {
      const known = await this.#turn.runExclusive(() => scan(this.index.known(), tried, isSigner));
      if (known !== undefined) return known;
      // Outside the turn, because it waits for Temporal.
      const live = await this.index.live();
      return await this.#turn.runExclusive(() => scan(live, tried, isSigner));
    } finally {
      this.#callers--;
    }
  }
}

async function scan(
  records: readonly SandboxRecord[],
  tried: Set<string>,
  isSigner: (sandboxId: string) => boolean,
): Promise<string | undefined> {
  await nextTurn();
  const most = limits.sandboxesForUnnamedUrls;
  // While there is room, those that ended lately are tried too, so that their URLs are answered with "not found".
  const candidates = records.length > most ? records.filter(({ status }) => !hasEnded(status.state)) : records;
  if (candidates.length > most) {
    const remedy = "use the sandbox's own host name, or send its id in the E2b-Sandbox-Id header";
    throw new CoppiceError('BadRequest', `With over ${most} sandboxes, a signed URL must name its own: ${remedy}`);
  }
  for (const { spec } of candidates) {
    if (tried.has(spec.sandboxId)) continue;
    if (isSigner(spec.sandboxId)) return spec.sandboxId;
    tried.add(spec.sandboxId);
    if (tried.size % sandboxesPerSlice === 0) await nextTurn();
  }
  return undefined;
}
