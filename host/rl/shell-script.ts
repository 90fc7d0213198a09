/** What an episode's bash reads, and what a person's does in a fork of it. */
import { readFileSync } from 'node:fs';
import { hookPath, keeperPath, shellFolder } from './keeper.js';
import { oldStatePath } from './old-steps.js';

const read = (name: string): string =>
  readFileSync(new URL(`../../../host/rl/guest/${name}.sh`, import.meta.url), 'utf8')
    .replace(/^ *#.*\n/gm, '')
    .replace('@list-variables@', () => read('list-variables'));

const quoted = (code: string): string => `$'${code.replace(/['\\]/g, '\\$&').replaceAll('\n', '\\n')}'`;

const statePath = `${shellFolder}/saved/state`;
const restore = `__coppice_file=${statePath} __coppice_old_file=${oldStatePath}\n${read('restore-state')}`;
const save = (path: string, keepsOptions: boolean): string =>
  `__coppice_file=${path} __coppice_keeps_options=${keepsOptions ? 'yes' : ''}\n${read('save-state')}`;

/** The hook takes itself off the list of builtins, and renames each state that it has saved whole. */
const serveSteps = `coppice_steps ${quoted(`enable -d coppice_steps\n${restore}`)} ${quoted(save(`${shellFolder}/saved/next`, true))}`;

/** A static bash loads nothing. It runs one command, and the next bash goes on from its state. */
const saveOnce = `{ __coppice_status=$?; [[ \${__coppice_is_saved-} ]] || (\\builtin eval ${quoted(save(statePath, false))}) || :; __coppice_is_saved=yes; } > /dev/null 2>&1`;
const runOneStep = [
  `BASH_EXECUTION_STRING=$(${keeperPath} take $$)`,
  `eval ${quoted(restore)}`,
  `\\builtin trap ${quoted(saveOnce)} EXIT`,
  '\\builtin eval "$BASH_EXECUTION_STRING"',
  saveOnce,
  '{ \\builtin set +x; } 2> /dev/null',
  '\\builtin exit "$__coppice_status"',
].join('; ');

/** One line, so that all of it is read before the input is closed, and a command's first line is line 1. */
export const shellScript = `exec < /dev/null; if enable -f ${hookPath} coppice_steps 2> /dev/null; then ${serveSteps}; else ${runOneStep}; fi\n`;

/** The task's folder and variables stand unless the steps have left a state of their own. */
export function terminalScript(step: number, workdir: string, variables: Readonly<Record<string, string>>): string {
  const lines = [
    ...Object.entries(variables).map(([name, value]) => `export -- ${quoted(`${name}=${value}`)} 2> /dev/null`),
    `cd -- ${workdir ? quoted(workdir) : '~'}`,
    `eval ${quoted(restore)}`,
    read('enter-terminal').replace('@step@', String(step)),
  ];
  return lines.join('\n');
}
