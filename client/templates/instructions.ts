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

function hereDocumentsOf(keyword: string, text: string): { name: string; dropsTabs: boolean }[] {
  if (!/^(RUN|COPY|ADD|ONBUILD)$/.test(keyword) || jsonList(text)) return [];
  return wordsOf(text).flatMap((word) => {
    const [, dash, name] = /^\d*<<(-?)([^<]+)$/.exec(word) ?? [];
    return name === undefined ? [] : [{ name: name.replace(/['"\\]/g, ''), dropsTabs: dash === '-' }];
  });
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
  for (let next = 0; next < lines.length;) {
    const line = next + 1;
    let joined = '';
    for (let isOpen = true; isOpen && next < lines.length;) {
      const part = lines[next++] ?? '';
      if (isBlankOrComment(part)) isOpen = joined !== '';
      else [joined, isOpen] = [joined + part.replace(continues, ''), continues.test(part)];
    }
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
  return { directives, instructions };
}

/**
 * Docker's own syntax is built into BuildKit, which would otherwise pull it from a registry, past the image map. The
 * line goes to the end of the directives, as a comment, so that the others hold and lines keep their numbers.
 */
export function withBuiltInSyntax(content: string, { directives }: Dockerfile): string {
  if (!/^(docker\.io\/)?docker\/dockerfile([:@]|$)/.test(directives.get('syntax') ?? '')) return content;
  const lines = content.split('\n');
  const others = lines.slice(0, directives.size).filter((line) => !/^\s*#\s*syntax/i.test(line));
  return [...others, '#', ...lines.slice(directives.size)].join('\n');
}
