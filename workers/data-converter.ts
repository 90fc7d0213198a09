import { fileURLToPath } from 'node:url';

const path = fileURLToPath(new URL('../domain/temporal/converters.js', import.meta.url));

/** For every client, every worker and the workflow bundle. */
export const dataConverter = { failureConverterPath: path, payloadConverterPath: path } as const;
