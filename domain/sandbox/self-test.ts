/** In an administrator's metadata, it names the host that the sandbox starts on. That sandbox leaves no lineage. */
export const selfTestKey = 'coppice.selfTestOn';
