import { testAdapter } from './frameworks/suite.js';

testAdapter('Tinker', 'python/src/coppice/tinker.py');
