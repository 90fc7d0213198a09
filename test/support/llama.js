/** A real model behind a real server: SmolLM2-135M-Instruct, in llama.cpp for the CPU. */
import { existsSync } from 'node:fs';
import { join } from 'node:path';
import { readConfig } from '../../dist/domain/process/config.js';
import { installFromCondaForge } from '../../dist/infra/setup/programs.js';
import { makeFolder, run, takeLock } from '../../dist/infra/setup/steps.js';
import { freePorts } from './local.js';
import { Child, repository } from './processes.js';
import { trainerPython } from './python-environments.js';

const model = 'HuggingFaceTB/SmolLM2-135M-Instruct';
const inCache = (path) => join(readConfig(process.env).cacheDir, path);

export const withoutLlama = 'SKIPPED: llama.cpp comes from conda-forge. Install micromamba.';
export const hasLlama = () => existsSync(inCache('llama-9222/installed')) && existsSync(inCache('smollm2'));
/** The same weights, for `from_pretrained`. */
export const transformersFolder = () => inCache('smollm2/transformers');

/** For a `.tools.js`. */
export async function installLlama() {
  await trainerPython.install();
  const python = trainerPython.find();
  if (!python) return;
  const lock = await takeLock('llama');
  try {
    await installFromCondaForge(inCache('llama-9222'), 'llama.cpp=9222=cpu*');
    await makeFolder(inCache('smollm2'), `Converting ${model}`, async (folder) => {
      const packages = join(folder, 'packages');
      await run([python, '-m', 'pip', 'install', '--quiet', '--no-deps', '--target', packages, 'gguf==0.19.0']);
      const converter = join(repository, 'test/support/llama_to_gguf.py');
      await run(['env', `PYTHONPATH=${packages}`, python, converter, model, folder]);
    });
  } finally {
    lock.close();
  }
}

/** Gives the `baseUrl` and `model` of a policy, and `stop`. `flags` go to llama-server. */
export async function startLlama(...flags) {
  const port = await freePorts(1);
  const server = new Child([
    inCache('llama-9222/bin/llama-server'),
    ...['--model', inCache('smollm2/model.gguf'), '--host', '127.0.0.1', '--port', String(port)],
    ...['--threads', '1', '--ctx-size', '8192', '--cache-ram', '0', ...flags],
  ]);
  await server.awaitOutput(/server is listening/);
  return { baseUrl: `http://127.0.0.1:${port}/v1`, model, stop: () => server.kill() };
}
