import { frameworksPython } from './frameworks/environment.js';

export default frameworksPython.install;
