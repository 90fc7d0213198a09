// The SDK takes a source-mapped stack for every promise that a workflow makes, at a cost that grows with its depth.
// Loaded once, before the SDK freezes `Error`.
Error.stackTraceLimit = 4;

export {};
