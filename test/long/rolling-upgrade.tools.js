export { default } from './upgrade.tools.js';
