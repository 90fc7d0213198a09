/** Commands in fenced blocks, for models that have no tools. */
import { toolName } from '../../domain/rl/actions.js';
import { rlLimits } from '../../domain/rl/limits.js';
import type { ToolCall } from '../../domain/rl/messages.js';
import { commandSchema } from '../../domain/rl/task.js';
import { ownCallId } from './chat-request.js';

const shellLanguages = ['', 'bash', 'sh', 'shell'];
const opening = /^(?<indent>[ \t]*)(?<fence>`{3,})(?<info>[^`]*)$/;
const example = '```bash\nyour command\n```';

export const fencedSystemPrompt =
  'You are working in a Linux sandbox. To run a command, reply with exactly one block like this:\n\n' +
  `${example}\n\n` +
  'You then get its output. The working directory and variables persist. When the task is done, reply without a block.';

export const fencedAdvice = `Nothing was run. Reply with exactly one block, with each fence on a line of its own:\n${example}`;

interface Block {
  readonly indent: string;
  readonly fence: string;
  readonly language: string;
  readonly lines: string[];
  isClosed: boolean;
}

/** As in Markdown, a block ends at a line of at least as many backticks as began it. The other lines are `prose`. */
function split(text: string): { blocks: Block[]; prose: string[] } {
  const blocks: Block[] = [];
  const prose: string[] = [];
  for (const line of text.split(/\r?\n/)) {
    const block = blocks.at(-1);
    if (block && !block.isClosed) {
      block.isClosed = /^`+$/.test(line.trim()) && line.trim().length >= block.fence.length;
      if (!block.isClosed) block.lines.push(line.startsWith(block.indent) ? line.slice(block.indent.length) : line);
      continue;
    }
    const { indent = '', fence, info = '' } = opening.exec(line)?.groups ?? {};
    const language = info.trim().split(/\s/, 1).join().toLowerCase();
    if (fence) blocks.push({ indent, fence, language, lines: [], isClosed: false });
    else prose.push(line);
  }
  return { blocks, prose };
}

function commandIn(text: string): Pick<ToolCall, 'command' | 'fault'> | undefined {
  const { blocks, prose } = split(text);
  const fault = (what: string) => ({ fault: `${what}. ${fencedAdvice}` });
  // Such a reply is a try at a command, and not the model's last word.
  if (prose.some((line) => /```(bash|sh|shell)\b/i.test(line))) {
    return fault('A block does not begin on a line of its own');
  }
  const [block, ...others] = blocks.filter(({ language }) => shellLanguages.includes(language));
  if (!block) return undefined;
  if (others.length > 0) return fault(`Your reply has ${others.length + 1} blocks`);
  if (!block.isClosed) return fault('Your block is not closed');
  const { data: command } = commandSchema.safeParse(block.lines.join('\n'));
  return command === undefined ? fault(`A command may have ${rlLimits.commandBytes} bytes, and no NUL`) : { command };
}

/** Some templates open the thoughts in the prompt, so that a reply only closes them. In a block, the tag is a command's. */
function withoutThoughts(text: string): string {
  const [before = '', ...after] = text.split('</think>');
  const isInBlock = split(before).blocks.at(-1)?.isClosed === false && !/^\s*<think>/.test(before);
  return after.length === 0 || isInBlock ? text : after.join('</think>');
}

/** One call or none. A block in the model's thoughts, or in another language, is no command. */
export function fencedCalls(text: string, index: number): ToolCall[] {
  const found = commandIn(withoutThoughts(text.replace(/^\ufeff/, '')));
  return found ? [{ id: ownCallId(index, 0), name: toolName, ...found }] : [];
}
