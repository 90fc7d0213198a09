export { installServerPython as default } from '../support/interpreter.js';
