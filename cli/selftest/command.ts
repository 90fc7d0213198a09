import { writeFileSync } from 'node:fs';
import { type Command, InvalidArgumentError, Option } from 'commander';
import { examples, whole } from '../flags.js';
import { plainJson, print } from '../output.js';
import { apiOf, clientConfigOf, withServerFlags } from '../settings.js';
import type { SelfTestOptions } from './selftest.js';

/** Where `base` gets its packages. */
const usualSite = 'http://deb.debian.org';

function site(text: string): URL {
  const url = URL.canParse(text) ? new URL(text) : undefined;
  if (url && /^https?:$/.test(url.protocol) && !url.username && !url.password) return url;
  throw new InvalidArgumentError('It must be an http:// or https:// URL, with no login.');
}

function upTo100(text: string): number {
  if (whole(text) >= 1 && whole(text) <= 100) return whole(text);
  throw new InvalidArgumentError('It must be from 1 to 100.');
}

export function addSelfTestCommand(program: Command): void {
  withServerFlags(program.command('selftest'))
    .description('prove that a running cluster works, on each of its hosts, and measure it')
    .addOption(
      new Option('--site <url>', 'a site that guests may reach, on which the network rules are tried')
        .argParser(site)
        .default(site(usualSite), usualSite),
    )
    .option('--expect-hosts <count>', 'fail if fewer hosts have joined', whole)
    .option('--rounds <count>', 'how many resumes and forks are timed on each host', upTo100, 5)
    .option('--concurrency <count>', 'how many hosts are tried at once', upTo100, 8)
    .option('--out <file>', 'also write the results there, as JSON')
    .addHelpText('after', examples('selftest', 'selftest --expect-hosts 12 --out selftest.json'))
    .action(async ({ out, ...options }: SelfTestOptions & { out?: string }, command: Command) => {
      const { selfTest } = await import('./selftest.js');
      const report = await selfTest(clientConfigOf(command), apiOf(command), options);
      print(command, report, () => report.print());
      if (out !== undefined) writeFileSync(out, `${plainJson(report, 2)}\n`);
      // Calls that an interrupt cut short may still be open.
      process.stdout.write('', () => process.exit(report.hasPassed ? 0 : 1));
    });
}
