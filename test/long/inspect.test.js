import { testAdapter } from './frameworks/suite.js';

testAdapter('Inspect', 'python/src/coppice/inspect');
