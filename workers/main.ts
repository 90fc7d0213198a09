/** The entry point of each process that a supervisor starts: `node main.js <role>`. */
import { readConfig } from '../domain/process/config.js';
import { type Role, runRole } from './roles.js';

await runRole(process.argv[2] as Role, readConfig(process.env));
