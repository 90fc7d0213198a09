import { timingSafeEqual } from 'node:crypto';
import { setImmediate as nextTurn } from 'node:timers/promises';
import { Mutex } from 'async-mutex';
import { fileSignature } from '../domain/http/envd.js';
import { CoppiceError } from '../domain/errors.js';
import type { Keys } from '../domain/keys.js';
import { limits } from '../domain/limits.js';
import type { SandboxRoll } from './lists/sandbox-roll.js';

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
    private readonly roll: Pick<SandboxRoll, 'known' | 'live'>,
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
      this.keys
        .acceptedTokens('envd', id)
        .some((token) => timingSafeEqual(given, Buffer.from(fileSignature(query, operation, token))));
    const tried = new Set<string>();
    this.#callers++;
    try {
      const known = await this.#turn.runExclusive(() => scan(this.roll.known(), tried, isSigner));
      if (known !== undefined) return known;
      // Outside the turn, because it waits for Temporal.
      const live = await this.roll.live();
      if (!live) {
        const remedy = "use the sandbox's own host name, or send its id in the E2b-Sandbox-Id header";
        const most = limits.sandboxesForUnnamedUrls;
        throw new CoppiceError('BadRequest', `With over ${most} sandboxes, a signed URL must name its own: ${remedy}`);
      }
      return await this.#turn.runExclusive(() => scan(live, tried, isSigner));
    } finally {
      this.#callers--;
    }
  }
}

async function scan(
  sandboxIds: readonly string[],
  tried: Set<string>,
  isSigner: (sandboxId: string) => boolean,
): Promise<string | undefined> {
  await nextTurn();
  for (const sandboxId of sandboxIds) {
    if (tried.has(sandboxId)) continue;
    if (isSigner(sandboxId)) return sandboxId;
    tried.add(sandboxId);
    if (tried.size % sandboxesPerSlice === 0) await nextTurn();
  }
  return undefined;
}
