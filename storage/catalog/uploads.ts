import { createHash } from 'node:crypto';
import { buildLimits, type Upload, uploadSchema } from '../../domain/templates/build.js';
import { CoppiceError } from '../../domain/errors.js';
import { randomId, sha256 } from '../../domain/keys.js';
import type { ObjectStore } from '../stores/object-store.js';
import { Records } from '../stores/records.js';

export const partsPrefix = 'uploads/parts/';
const partBytes = 4 << 20;

/** The client's hash proves nothing about the bytes, so it is a name, and only within one template. */
const idOf = (templateId: string, hash: string): string => sha256(`${templateId}/${hash}`);

export const uploadTooLarge = (maxBytes: number): CoppiceError =>
  new CoppiceError('BadRequest', `An upload may have at most ${maxBytes} bytes`);

/** Archives that clients send for builds. They are kept in parts, and no more than one part is ever in memory. */
export class Uploads {
  readonly records: Records<Upload>;

  constructor(
    private readonly store: ObjectStore,
    private readonly maxBytes: number = buildLimits.uploadBytes,
  ) {
    this.records = new Records(store, 'uploads/records/', uploadSchema);
  }

  /** Finding an upload counts as using it. */
  async find(templateId: string, hash: string, now = Date.now()): Promise<Upload | undefined> {
    const isFresh = (upload?: Upload): upload is Upload => !!upload && now - upload.usedAt <= buildLimits.keepMs;
    return this.records.update(idOf(templateId, hash), (current) => {
      if (!isFresh(current)) return undefined;
      return now - current.usedAt < 3600_000 ? current : { ...current, usedAt: now };
    });
  }

  /** The record is written last, so an upload that is cut short is never seen. */
  async put(templateId: string, hash: string, content: AsyncIterable<Buffer>, now = Date.now()): Promise<void> {
    const upload = { uploadId: `${now}-${randomId()}`, parts: 0, bytes: 0 };
    const digest = createHash('sha256');
    const part = Buffer.allocUnsafe(partBytes);
    let filled = 0;
    const flush = async (): Promise<void> => {
      await this.store.put(`${partsPrefix}${upload.uploadId}/${upload.parts++}`, part.subarray(0, filled));
      filled = 0;
    };
    for await (const data of content) {
      upload.bytes += data.length;
      if (upload.bytes > this.maxBytes) throw uploadTooLarge(this.maxBytes);
      digest.update(data);
      for (let at = 0; at < data.length;) {
        const copied = data.copy(part, filled, at);
        at += copied;
        filled += copied;
        if (filled === partBytes) await flush();
      }
    }
    if (upload.bytes === 0) throw new CoppiceError('BadRequest', 'The upload is empty; it must be a tar archive');
    if (filled > 0) await flush();
    await this.records.put(idOf(templateId, hash), { ...upload, sha256: digest.digest('hex'), usedAt: now });
  }

  async *read({ uploadId, parts, sha256: expected }: Upload): AsyncGenerator<Buffer, void> {
    const digest = createHash('sha256');
    for (let index = 0; index < parts; index++) {
      const part = await this.store.getRange(`${partsPrefix}${uploadId}/${index}`, 0, partBytes);
      if (!part) throw new CoppiceError('Corrupt', `Part ${index} of upload ${uploadId} is not in the store`);
      digest.update(part);
      if (index === parts - 1 && digest.digest('hex') !== expected) {
        throw new CoppiceError('Corrupt', `Upload ${uploadId} is damaged; send it again with forceUpload`);
      }
      yield part;
    }
  }
}
