import { mkdirSync, writeFileSync } from 'node:fs';
import { dirname, join } from 'node:path';

export const scoring = (condition) =>
  `#!/bin/bash\nif ${condition}; then echo 1; else echo 0; fi > /logs/verifier/reward.txt\n`;

const plainTask = {
  'task.toml': '[environment]\nmemory_mb = 512\n',
  'instruction.md': 'Make /done.\n',
  'environment/Dockerfile': 'FROM localhost/coppice/base\nUSER root\n',
  'solution/solve.sh': '#!/bin/bash\ntouch /done\n',
  'tests/test.sh': scoring('test -e /done'),
};

/** For each name, a small Harbor task with these files written over it. Null leaves a file out. */
export function writeSet(folder, tasks) {
  for (const [name, files] of Object.entries(tasks)) {
    for (const [file, content] of Object.entries({ ...plainTask, ...files })) {
      if (content === null) continue;
      mkdirSync(dirname(join(folder, name, file)), { recursive: true });
      writeFileSync(join(folder, name, file), content);
    }
  }
  return folder;
}
