/** Runs in the namespace that stands for the rest of the world: echo servers on every address, and DNS. */
import { createSocket } from 'node:dgram';
import { createServer } from 'node:net';
import { dnsAnswer } from './dns-answer.js';

const [dnsAddress, zone, ...addresses] = process.argv.slice(2);
const names = JSON.parse(zone);

function answer(query) {
  const { name, message } = dnsAnswer(query, names);
  console.log(`asked ${name}`);
  return message;
}

function serveUdp(port, address, reply) {
  const socket = createSocket('udp4', (message, from) => socket.send(reply(message), from.port, from.address));
  socket.bind(port, address);
}

serveUdp(53, dnsAddress, answer);
for (const address of addresses) serveUdp(8080, address, (message) => message);
createServer((socket) =>
  socket
    .on('error', () => {})
    .on('data', (data) => {
      const reply = answer(data.subarray(2));
      socket.write(Buffer.concat([Buffer.of(0, reply.length), reply]));
    }),
).listen(53, dnsAddress);
const echo = (socket) => socket.on('error', () => {}).pipe(socket);
createServer(echo).listen(8081, '::');
createServer(echo).listen(8080, '::', () => console.log('serving'));
