// Runs first in each of Deno's kernels. The block keeps its names from the user's code.
{
  const { createRequire } = await import('node:module');
  const { Buffer } = await import('node:buffer');
  // The only way to the run's output that code cannot replace, as it can `console.log`.
  const { print } = globalThis.Deno[globalThis.Deno.internal].core;

  // Code that was written for Node expects these.
  globalThis.require = createRequire(`${process.cwd()}/`);
  for (const stream of [process.stdout, process.stderr]) {
    stream.write = (data, ...rest) => {
      print(typeof data === 'string' ? data : Buffer.from(data).toString(), stream === process.stderr);
      if (typeof rest.at(-1) === 'function') queueMicrotask(rest.at(-1));
      return true;
    };
  }

  /** The kernel does not say what is wrong with code that it cannot parse, and the loader of modules does. */
  async function throwSyntaxError(code) {
    // The first line keeps code that does parse from running.
    const source = Buffer.from(`throw null;\n${code}`).toString('base64');
    const error = await import(`data:application/typescript;base64,${source}`).catch((thrown) => thrown);
    const [, problem, line] = /^SyntaxError: (.*)[^]*:(\d+):\d+\s*$/.exec(error?.message) ?? [];
    if (problem) throw new SyntaxError(`${problem} (line ${line - 1})`);
  }

  globalThis[Symbol.for('coppice')] = { print, throwSyntaxError };
}
