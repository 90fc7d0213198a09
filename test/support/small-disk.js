import { execFileSync } from 'node:child_process';
import { closeSync, mkdirSync, openSync, rmSync, writeSync } from 'node:fs';
import { join } from 'node:path';
import { requireIsolation } from './isolate.js';

/** A file system of its own on a folder, which a test can fill to its last block. */
export class SmallDisk {
  constructor(folder, sizeMb) {
    requireIsolation();
    this.folder = folder;
    mkdirSync(folder, { recursive: true });
    execFileSync('mount', ['-t', 'tmpfs', '-o', `size=${sizeMb}m`, 'disk', folder]);
  }

  fill() {
    const file = openSync(join(this.folder, 'ballast'), 'a');
    const block = Buffer.alloc(1 << 20);
    try {
      for (;;) writeSync(file, block);
    } catch (error) {
      if (error.code !== 'ENOSPC') throw error;
    } finally {
      closeSync(file);
    }
  }

  makeRoom() {
    rmSync(join(this.folder, 'ballast'), { force: true });
  }

  unmount() {
    execFileSync('umount', ['--lazy', this.folder]);
  }
}
