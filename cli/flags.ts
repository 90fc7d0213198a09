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

const unitSeconds: Readonly<Record<string, number>> = { m: 60, h: 3600, d: 86400 };

/** In seconds. */
export function duration(text: string): number {
  const [, count, unit = ''] = /^(\d{1,9}(?:\.\d+)?) ?([smhd]?)$/.exec(text.trim().toLowerCase()) ?? [];
  if (Number(count) > 0) return Number(count) * (unitSeconds[unit] ?? 1);
  throw new InvalidArgumentError('It must be a time, such as 90s, 45m, 12h or 3d.');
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
