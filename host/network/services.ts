import { lookup } from 'node:dns/promises';
import { readFileSync } from 'node:fs';
import { z } from 'zod';
import { within } from '../../domain/async.js';
import type { Config } from '../../domain/process/config.js';
import { writeAtomically } from '../../storage/files.js';
import type { Endpoint } from './rules.js';

const lookupWaitMs = 2000;

const knownSchema = z.object({
  format: z.literal(1),
  hostUrls: z.array(z.url()),
  addresses: z.record(z.string(), z.array(z.ipv4())),
});
type Known = z.infer<typeof knownSchema>;

function readKnown(file: string): Known {
  try {
    return knownSchema.parse(JSON.parse(readFileSync(file, 'utf8')));
  } catch {
    return { format: 1, hostUrls: [], addresses: {} };
  }
}

/** Finds the cluster's own addresses, which are kept from guests even where they are public. */
export class ClusterServices {
  /** Also in `file`, so that an outage of DNS or of the store opens nothing, even across a restart. */
  #known: Known;

  constructor(
    private readonly config: Pick<Config, 'temporalAddress' | 's3Endpoint'>,
    private readonly file: string,
  ) {
    this.#known = readKnown(file);
  }

  /** Without `listed`, the hosts are taken to be those of last time. */
  async find(listed: string[] | undefined): Promise<Endpoint[]> {
    const { temporalAddress, s3Endpoint } = this.config;
    const hostUrls = listed ?? this.#known.hostUrls;
    const names = [temporalAddress && `grpc://${temporalAddress}`, s3Endpoint, ...hostUrls].flatMap((url) =>
      url && URL.canParse(url) ? new URL(url).hostname : [],
    );
    const resolve = async (name: string): Promise<[string, string[]]> => {
      const found = await within(lookupWaitMs, name, lookup(name, { family: 4, all: true })).catch(() => undefined);
      return [name, found?.map(({ address }) => address) ?? this.#known.addresses[name] ?? []];
    };
    const addresses = Object.fromEntries(await Promise.all([...new Set(names)].map(resolve)));
    this.#known = { format: 1, hostUrls, addresses };
    writeAtomically(this.file, JSON.stringify(this.#known));
    return [...new Set(Object.values(addresses).flat())].map((range) => ({ range, port: undefined }));
  }
}
