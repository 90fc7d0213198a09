import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { packageRoot } from '../../infra/setup/guest-files.js';
import type { Trial } from './trial.js';

const start = 'mkfifo ask answer; setsid python3 -S -c "$1" "$2" < /dev/null > busy.log 2>&1 & echo $! > busy.pid';
/** The pipes would wait for ever for a program that has died. */
const ask = `pid=$(cat busy.pid)
(echo "$1" > ask; cat answer) & asking=$!
while kill -0 $asking 2> /dev/null; do
  kill -0 $pid 2> /dev/null || { kill $asking; echo "The busy program has died: $(cat busy.log)" >&2; exit 1; }
  sleep 0.2
done`;

/** A sandbox in which busy_guest.py runs. */
export class BusyGuest {
  private constructor(
    readonly trial: Trial,
    private name: string,
    private writes: number,
  ) {}

  static async start(trial: Trial, megabytes: number): Promise<BusyGuest> {
    await trial.run(start, readFileSync(join(packageRoot, 'cli/selftest/busy_guest.py'), 'utf8'), String(megabytes));
    const guest = new BusyGuest(trial, 'first', 0);
    await guest.verify('source');
    return guest;
  }

  /** What a fork of this one must be. */
  copyIn(child: Trial): BusyGuest {
    return new BusyGuest(child, this.name, this.writes);
  }

  /** Fails unless the program has run on, and all its memory is right. Its later writes carry `nextName`. */
  async verify(nextName = this.name): Promise<void> {
    const [name, writes, wrongBlocks] = (await this.trial.run(ask, nextName)).split(' ');
    const subject = `Sandbox ${this.trial.sandboxId}`;
    if (wrongBlocks !== '0') {
      throw new Error(`${subject} has wrong memory, in ${wrongBlocks ?? 'some'} block(s) of 256 KiB`);
    }
    if (name !== this.name) throw new Error(`${subject} has the memory of '${name ?? ''}', not '${this.name}'`);
    if (!(Number(writes) > this.writes)) throw new Error(`${subject} has gone back in time`);
    this.name = nextName;
    this.writes = Number(writes);
  }
}
