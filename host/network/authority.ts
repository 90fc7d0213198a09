/** Signs the certificates under which a host answers its guests in place of a site. Only guests trust it. */
import 'reflect-metadata';
import { createECDH, KeyObject, webcrypto } from 'node:crypto';
import { isIP } from 'node:net';
import { createSecureContext, type SecureContext } from 'node:tls';
import * as x509 from '@peculiar/x509';

const algorithm = { name: 'ECDSA', namedCurve: 'P-256', hash: 'SHA-256' };
const times = { notBefore: new Date('2020-01-01'), notAfter: new Date('2120-01-01') };

export interface Authority {
  /** In PEM form. */
  readonly certificate: string;
  readonly contextFor: (hostName: string) => Promise<SecureContext>;
}

async function keyPairOf(secret: Buffer) {
  const curve = createECDH('prime256v1');
  curve.setPrivateKey(secret);
  const point = curve.getPublicKey();
  const [x, y, d] = [point.subarray(1, 33), point.subarray(33), secret].map((part) => part.toString('base64url'));
  const open = { kty: 'EC', crv: 'P-256', x, y };
  return {
    publicKey: await webcrypto.subtle.importKey('jwk', open, algorithm, true, ['verify']),
    privateKey: await webcrypto.subtle.importKey('jwk', { ...open, d }, algorithm, true, ['sign']),
  };
}

/** Every host derives the same key from `secret`, since a snapshot may be restored on any. */
export async function openAuthority(secret: Buffer, commonName: string): Promise<Authority> {
  const own = await keyPairOf(secret);
  const ofSites = await webcrypto.subtle.generateKey(algorithm, true, ['sign', 'verify']);
  const key = KeyObject.from(ofSites.privateKey).export({ type: 'pkcs8', format: 'pem' });
  const issuer = `CN=${commonName}`;

  // Python, from 3.13 on, refuses a chain that lacks these identifiers and usages.
  const sign = async (subject: string, publicKey: webcrypto.CryptoKey, more: x509.Extension[]): Promise<string> => {
    const extensions = [
      await x509.SubjectKeyIdentifierExtension.create(publicKey),
      await x509.AuthorityKeyIdentifierExtension.create(own.publicKey),
      ...more,
    ];
    const facts = { subject, issuer, publicKey, signingKey: own.privateKey, signingAlgorithm: algorithm, extensions };
    return (await x509.X509CertificateGenerator.create({ ...facts, ...times })).toString('pem');
  };
  return {
    certificate: await sign(issuer, own.publicKey, [
      new x509.BasicConstraintsExtension(true, 0, true),
      new x509.KeyUsagesExtension(x509.KeyUsageFlags.keyCertSign, true),
    ]),
    async contextFor(value) {
      const cert = await sign('CN=Coppice host', ofSites.publicKey, [
        new x509.SubjectAlternativeNameExtension([{ type: isIP(value) ? 'ip' : 'dns', value }]),
        new x509.ExtendedKeyUsageExtension([x509.ExtendedKeyUsage.serverAuth]),
      ]);
      return createSecureContext({ key, cert });
    },
  };
}
