import { pythonEnvironment } from '../support/python-environments.js';

export const clientsPython = pythonEnvironment('python-model-clients', {
  pip: [['openai==3.76.1', 'anthropic==2.25.0']],
});

export default clientsPython.install;
