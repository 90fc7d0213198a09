/** What commands are declared with: readers of flags' values, and examples for `--help`. */
import { type Command, InvalidArgumentError } from 'commander';

export const repeated = (value: string, earlier: string[] = []): string[] => [...earlier, value];

export function whole(text: string): number {
  if (/^\d{1,9}$/.test(text)) return Number(text);
  throw new InvalidArgumentError('It must be a whole number.');
}

export function decimal(text: string): number {
  if (/^-?(\d{1,9}(\.\d*)?|\.\d+)$/.test(text)) return Number(text);
  throw new InvalidArgumentError('It must be a number.');
}

export function positive(text: string): number {
  if (decimal(text) > 0) return Number(text);
  throw new InvalidArgumentError('It must be more than 0.');
}

export const examples = (...lines: string[]): string =>
  `\nExamples:\n${lines.map((line) => `  coppice ${line}`).join('\n')}`;

/** For a repeated `name=value`. */
export function pairs(text: string, earlier: Readonly<Record<string, string>> = {}): Record<string, string> {
  const [, name, value = ''] = /^([^=]+)=(.*)$/s.exec(text) ?? [];
  if (name === undefined) throw new InvalidArgumentError('It must be name=value.');
  return { ...earlier, [name]: value };
}

export const withJsonFlag = (command: Command): Command => command.option('--json', 'print JSON');
