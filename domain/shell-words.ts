/** Text that a shell takes as one word, whatever it holds. */
export const quoted = (text: string): string => `'${text.replaceAll("'", "'\\''")}'`;

export const quotedWords = (words: readonly string[]): string => words.map(quoted).join(' ');
