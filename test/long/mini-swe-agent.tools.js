import { join } from 'node:path';
import { readConfig } from '../../dist/domain/process/config.js';
import { installFromCondaForge } from '../../dist/infra/setup/programs.js';
import { makeFolder, run } from '../../dist/infra/setup/steps.js';
import { installLlama } from '../support/llama.js';
import { findOnPath } from '../../dist/host/find-on-path.js';

const inCache = (path) => join(readConfig(process.env).cacheDir, path);
export const miniArchive = () => inCache('mini-swe-agent-2.4.6/packages.tar');

/** All that it requires but `datasets`, which only its benchmark runner imports, and which is half of its size. */
const requirements = [
  ...['litellm==1.115.1', 'openai', 'pydantic', 'jinja2', 'pyyaml', 'requests', 'tenacity', 'rich', 'python-dotenv'],
  ...['typer', 'platformdirs', 'textual', 'prompt_toolkit'],
];

/** For the Python of `base`, and compiled here, since an emulated guest would take many minutes. */
export default async function install() {
  await installLlama();
  if (!findOnPath('micromamba')) return;
  await installFromCondaForge(inCache('python-3.11'), 'python=3.11', 'pip');
  await makeFolder(inCache('mini-swe-agent-2.4.6'), 'Installing mini-swe-agent for guests', async (folder) => {
    const packages = join(folder, 'packages');
    const pip = [inCache('python-3.11/bin/python'), '-m', 'pip', 'install', '--quiet', '--target', packages];
    await run([...pip, ...requirements]);
    await run([...pip, '--no-deps', 'mini-swe-agent==2.4.6']);
    await run([
      'tar',
      '--create',
      '--remove-files',
      '--file',
      join(folder, 'packages.tar'),
      '--directory',
      folder,
      'packages',
    ]);
  });
}
