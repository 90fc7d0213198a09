/** Cuts a Dockerfile into instructions, and gives them no meaning. */

export interface Instruction {
  readonly line: number;
  /** In capitals. */
  readonly keyword: string;
  /** The leading `--name=value` words. */
  readonly flags: readonly (readonly [name: string, value: string])[];
  /** What follows them, with continued lines joined. A here-document's body is no part of it. */
  readonly text: string;
  readonly hasHereDocument: boolean;
}

export interface Dockerfile {
  /** The whole text, with `<< END` written `<<END`. */
  readonly content: string;
  /** Parser directives, by their names in lower case. */
  readonly directives: ReadonlyMap<string, string>;
  readonly instructions: readonly Instruction[];
}

const directiveLine = /^\s*#\s*(syntax|escape|check)\s*=\s*(\S.*?)\s*$/i;
const isBlankOrComment = (line: string): boolean => /^\s*(#|$)/.test(line);

export const wordsOf = (text: string): string[] => text.match(/(?:'[^']*'|"(?:\\.|[^"\\])*"|\\.|[^ \t])+/gs) ?? [];

export function jsonList(text: string): string[] | undefined {
  try {
    const list: unknown = JSON.parse(text);
    return Array.isArray(list) && list.every((item) => typeof item === 'string') ? list : undefined;
  } catch {
    return undefined;
  }
}

const bare = (word: string): string => word.replace(/['"\\]/g, '');

function hereDocumentsOf(keyword: string, text: string): { name: string; dropsTabs: boolean }[] {
  if (!/^(RUN|COPY|ADD|ONBUILD)$/.test(keyword) || jsonList(text)) return [];
  return wordsOf(text).flatMap((word) => {
    const [, dash, name] = /^\d*<<(-?)([^<]+)$/.exec(word) ?? [];
    return name === undefined ? [] : [{ name: bare(name), dropsTabs: dash === '-' }];
  });
}

/** Docker has come to take `<< END`, which Debian 13's BuildKit does not. With no line `END`, it is a shift. */
function closeHereDocumentGaps(instruction: string, laterLines: readonly string[]): string {
  const parts = /^[ \t]*#.*|'[^']*'|"(?:\\[^]|[^"\\])*"|\\.|(?<=\s\d*<<)[ \t]+(?=([^\s<]+))/gm;
  return instruction.replace(parts, (part, name?: string) => (name && laterLines.includes(bare(name)) ? '' : part));
}

export function readDockerfile(content: string): Dockerfile {
  const lines = content.split('\n');
  const directives = new Map<string, string>();
  for (const line of lines) {
    const [, name, value = ''] = directiveLine.exec(line) ?? [];
    if (name === undefined) break;
    directives.set(name.toLowerCase(), value);
  }
  const continues = directives.get('escape') === '`' ? /`[ \t]*$/ : /\\[ \t]*$/;

  const instructions: Instruction[] = [];
  let next = 0;
  while (next < lines.length) {
    const line = next + 1;
    if (isBlankOrComment(lines[next++] ?? '')) continue;
    const isOpen = (part = ''): boolean => isBlankOrComment(part) || continues.test(part);
    while (next < lines.length && isOpen(lines[next - 1])) next++;
    let parts = lines.slice(line - 1, next);
    if (/^\s*(RUN|COPY|ADD|ONBUILD)\s[^]*<<[ \t]/i.test(parts.join('\n'))) {
      parts = closeHereDocumentGaps(parts.join('\n'), lines.slice(next)).split('\n');
      lines.splice(line - 1, parts.length, ...parts);
    }
    const joined = parts.map((part) => (isBlankOrComment(part) ? '' : part.replace(continues, ''))).join('');
    const [, word, flagText = '', text = ''] = /^(\S+)\s*((?:--\S+(?:\s+|$))*)(.*)$/s.exec(joined.trim()) ?? [];
    if (word === undefined) continue;
    const keyword = word.toUpperCase();
    const flags = [...flagText.matchAll(/--([^\s=]+)=?(\S*)/g)].map(
      ([, name = '', value = '']) => [name, value] as const,
    );
    const documents = hereDocumentsOf(keyword, text);
    for (const { name, dropsTabs } of documents) {
      while (next < lines.length && (lines[next++] ?? '').replace(dropsTabs ? /^\t+/ : /^/, '') !== name);
    }
    instructions.push({ line, keyword, flags, text, hasHereDocument: documents.length > 0 });
  }
  return { content: lines.join('\n'), directives, instructions };
}

/**
 * Docker's own syntax is built into BuildKit, which would otherwise pull it from a registry, past the image map. The
 * line goes to the end of the directives, as a comment, so that the others hold and lines keep their numbers.
 */
export function withBuiltInSyntax({ content, directives }: Dockerfile): string {
  if (!/^(docker\.io\/)?docker\/dockerfile([:@]|$)/.test(directives.get('syntax') ?? '')) return content;
  const lines = content.split('\n');
  const others = lines.slice(0, directives.size).filter((line) => !/^\s*#\s*syntax/i.test(line));
  return [...others, '#', ...lines.slice(directives.size)].join('\n');
}
