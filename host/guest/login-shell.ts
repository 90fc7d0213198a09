import { posix } from 'node:path';

/**
 * Debian's and Ubuntu's ~/.bash_logout clears the console when the outermost shell exits. With no console that fails,
 * and under `set -e` its status replaces the command's. So a login bash that is given a command starts one level down.
 */
export function loginVariables(cmd: string, args: readonly string[]): Record<string, string> {
  const firstOperand = args.findIndex((word) => !word.startsWith('-'));
  const options = firstOperand < 0 ? args : args.slice(0, firstOperand);
  const isLogin = options.some((option) => /^(--login$|-[a-z]*l)/.test(option));
  const hasCommand = options.some((option) => /^-[a-z]*c/.test(option));
  return posix.basename(cmd) === 'bash' && isLogin && hasCommand ? { SHLVL: '1' } : {};
}
