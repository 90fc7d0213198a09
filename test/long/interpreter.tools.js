export { installSdkAndWheels as default } from '../support/interpreter.js';
