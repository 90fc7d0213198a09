import { createWriteStream } from 'node:fs';
import { pipeline } from 'node:stream/promises';
import { type Command, Option } from 'commander';
import { Rollout } from '../client/rollout.js';
import { rolloutSequences, type SequenceOptions } from '../client/sequences.js';
import { examples } from './flags.js';
import { causeOf, openResults } from './rollout-report.js';
import { apiOf } from './settings.js';

interface Options extends SequenceOptions {
  readonly out?: string;
}

async function exportSequences(id: string, { out, inherited }: Options, command: Command): Promise<void> {
  const api = apiOf(command);
  const rollout = new Rollout(api, id);
  // Or a mistyped id would empty the file.
  await rollout.describe();
  const fd = openResults(out, 'w');
  const counts = { sequences: 0, unrewarded: 0 };
  let failure: Error | undefined;
  async function* lines(): AsyncGenerator<string> {
    try {
      for await (const group of rolloutSequences(api, id, { inherited })) {
        counts.sequences += group.length;
        counts.unrewarded += group.filter(({ reward }) => reward === null).length;
        for (const sequence of group) yield `${JSON.stringify(sequence)}\n`;
      }
    } catch (error) {
      // A pipeline that fails drops the lines that it has not written yet.
      failure = error as Error;
    }
  }
  await pipeline(lines, fd === undefined ? process.stdout : createWriteStream('', { fd }));
  console.error(`${counts.sequences} sequence(s), of which ${counts.unrewarded} have no reward`);
  if (failure) throw failure;
  const view = await rollout.describe();
  if (view.state !== 'completed') throw new Error(`The rollout ended as ${view.state}${causeOf(view)}`);
  if (counts.unrewarded === counts.sequences) {
    throw new Error(`No episode got a reward; \`coppice rollout attach ${id}\` says why`);
  }
}

export function addExportCommand(command: Command): void {
  command
    .description('write token ids, loss mask, logprobs and reward as JSON Lines, until the rollout is over')
    .option('--out <file>', 'written anew (default: standard output)')
    .addOption(
      new Option('--inherited <turns>', 'mask: no loss on what a branch has from its parent (default: keep)').choices([
        'keep',
        'mask',
      ]),
    )
    .addHelpText('after', examples('rollout export <id> --out sequences.jsonl'))
    .action(exportSequences);
}
