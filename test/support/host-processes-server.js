/** The inside of emulated-machine.js. Each line of input is a call, and each of output an answer. */
import { createInterface } from 'node:readline';
import { HostProcesses } from './host-processes.js';

const host = new HostProcesses(...JSON.parse(process.argv[2]));

createInterface(process.stdin).on('line', async (line) => {
  const { id, method, args } = JSON.parse(line);
  try {
    console.log(JSON.stringify({ id, value: await host[method](...args) }));
  } catch (error) {
    console.log(JSON.stringify({ id, error: error.stack }));
  }
});
