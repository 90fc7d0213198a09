import { testAdapter } from './frameworks/suite.js';

testAdapter('OpenEnv', 'python/src/coppice/openenv.py');
