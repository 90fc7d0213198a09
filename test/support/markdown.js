const fencedBlock = /^```(\w*)\n(.*?)^```$/gms;

export const codeBlocksOf = (markdown) =>
  [...markdown.matchAll(fencedBlock)].map(([, language, text]) => ({ language, text }));

export const withoutCodeBlocks = (markdown) => markdown.replace(fencedBlock, '');
