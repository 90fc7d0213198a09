import { testAdapter } from './frameworks/suite.js';

testAdapter('verl', 'python/src/coppice/verl.py');
