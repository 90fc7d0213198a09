export { installLlama as default } from '../support/llama.js';
