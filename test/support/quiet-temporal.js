/** Import this before making a Temporal worker. Its runtime can be installed only once in a process. */
import { DefaultLogger, Runtime } from '@temporalio/worker';

Runtime.install({ logger: new DefaultLogger('ERROR'), shutdownSignals: [] });
