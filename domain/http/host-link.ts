/** The API and a host speak TLS with a key that both derive from the secret, so each proves itself with no certificate. */
import type { ConnectionOptions, TlsOptions } from 'node:tls';
import type { Keys } from '../keys.js';

/** The one suite has no certificates, and TLS 1.3 would allow them, so nothing but the key can complete a handshake. */
const suite = { ciphers: 'ECDHE-PSK-CHACHA20-POLY1305', minVersion: 'TLSv1.2', maxVersion: 'TLSv1.2' } as const;

/** Each host has its own key, so one that inherits another's address is not taken for it. */
export const hostSide = (keys: Keys, hostId: string): TlsOptions => ({
  ...suite,
  pskCallback: (_socket, identity) => keys.hostKey(hostId, identity),
});

export const apiSide = (keys: Keys, hostId: string): ConnectionOptions => ({
  ...suite,
  pskCallback: () => ({ identity: keys.fingerprint, psk: keys.hostKey(hostId) }),
  checkServerIdentity: () => undefined,
});
