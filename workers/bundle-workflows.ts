/** Run after each compile, so that a control worker starts without bundling. */
import { writeFileSync } from 'node:fs';
import { fileURLToPath } from 'node:url';
import { bundleWorkflowCode, DefaultLogger } from '@temporalio/worker';
import { workflowBundlePath } from './control.js';
import { dataConverter } from './data-converter.js';

const inWorkflows = (name: string): string => fileURLToPath(new URL(`../workflows/${name}`, import.meta.url));
const { code } = await bundleWorkflowCode({
  workflowsPath: inWorkflows('index.js'),
  // Loaded once for all workflows, and not for each as it starts. So no module may hold state, which the linter checks.
  preloadModules: [inWorkflows('shared/short-stacks.js'), inWorkflows('index.js')],
  workflowInterceptorModules: [inWorkflows('shared/well-formed-commands.js'), inWorkflows('shared/traces.js')],
  ...dataConverter,
  logger: new DefaultLogger('ERROR'),
});
writeFileSync(workflowBundlePath, code);
