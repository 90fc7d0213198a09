import { trainerPython } from '../support/python-environments.js';

export default trainerPython.install;
