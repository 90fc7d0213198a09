export { installWithEntryPoint as default } from './frameworks/environment.js';
