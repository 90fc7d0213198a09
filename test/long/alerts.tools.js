export { default } from './monitoring.tools.js';
