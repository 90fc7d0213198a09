/** Web sites and their DNS, at a public-looking address on the loopback of the test's own namespace. */
import { execFileSync } from 'node:child_process';
import { createSocket } from 'node:dgram';
import { once } from 'node:events';
import { readFileSync } from 'node:fs';
import * as http from 'node:http';
import * as https from 'node:https';
import { join } from 'node:path';
import { buffer } from 'node:stream/consumers';
import { dnsAnswer } from './dns-answer.js';
import { requireIsolation } from './isolate.js';

export const sitesAddress = '198.51.100.10';

/** Every name is at the one address, and the certificate covers those in `certified`. `variables` are for the hosts. */
export async function startSites(folder, certified, uncertified = []) {
  requireIsolation();
  execFileSync('ip', ['address', 'add', sitesAddress, 'dev', 'lo']);
  const [cert, key] = ['sites.pem', 'sites.key'].map((name) => join(folder, name));
  const subject = ['-subj', '/CN=Sites', '-addext', `subjectAltName=${certified.map((name) => `DNS:${name}`)}`];
  execFileSync('openssl', ['req', '-x509', '-newkey', 'rsa:2048', '-nodes', '-keyout', key, '-out', cert, ...subject], {
    stdio: 'pipe',
  });

  const requests = [];
  async function answer(request, response) {
    const { length } = await buffer(request);
    requests.push({ url: request.url, headers: request.headers, length });
    response.end(request.url === '/large' ? Buffer.alloc(8 << 20) : 'ok');
  }
  const plain = http.createServer(answer).listen(80, sitesAddress);
  const secure = https
    .createServer({ cert: readFileSync(cert), key: readFileSync(key) }, answer)
    .listen(443, sitesAddress);
  secure.on('upgrade', (request, socket) => {
    requests.push({ url: request.url, headers: request.headers });
    socket
      .on('error', () => {})
      .write('HTTP/1.1 101 Switching Protocols\r\nconnection: upgrade\r\nupgrade: echo\r\n\r\n');
    socket.pipe(socket);
  });
  // A guest that has gone closes nothing.
  for (const server of [plain, secure]) server.on('connection', (socket) => socket.unref());
  const names = Object.fromEntries([...certified, ...uncertified].map((name) => [name, sitesAddress]));
  const dns = createSocket('udp4', (query, from) => dns.send(dnsAnswer(query, names).message, from.port, from.address));
  await Promise.all([plain, secure, dns.bind(53, sitesAddress)].map((server) => once(server.unref(), 'listening')));
  return {
    requests,
    variables: {
      COPPICE_NETWORK_DNS: sitesAddress,
      COPPICE_NETWORK_ALLOW: `${sitesAddress}:80,${sitesAddress}:443`,
      COPPICE_GUEST_CA_FILE: cert,
    },
  };
}
