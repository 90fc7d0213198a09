import type { FastifyInstance, FastifyRequest } from 'fastify';
import { Semaphore } from 'async-mutex';
import { z } from 'zod';
import { buildLimits } from '../../domain/templates/build.js';
import { CoppiceError } from '../../domain/errors.js';
import { headerOf } from '../../domain/http/http.js';
import { sameSecret } from '../../domain/keys.js';
import { uploadTooLarge } from '../../storage/catalog/uploads.js';
import { paramOf, parse } from '../requests.js';
import type { Services } from '../services.js';
import { hashSchema } from './recipe.js';
import { requireTemplate } from './views.js';

const idleMs = 120_000;

/** As the client reached this server, which may be through a proxy. */
function originOf({ raw, protocol, host }: FastifyRequest): string {
  const forwarded = (name: string) => headerOf(raw, `x-forwarded-${name}`)?.split(',')[0]?.trim();
  return `${forwarded('proto') ?? protocol}://${forwarded('host') ?? host}`;
}

export function uploadRoutes(app: FastifyInstance, { catalog, keys }: Services): void {
  const path = '/templates/:id/files/:hash';
  const signatureOf = (...parts: string[]): string => keys.digest(`upload ${JSON.stringify(parts)}`);
  const turns = new Semaphore(buildLimits.uploadsAtOnce);
  let arrivals = 0;

  app.get(path, async (request, reply) => {
    const { hash } = parse(z.object({ hash: hashSchema }), request.params);
    const { templateId } = await requireTemplate(catalog, paramOf(request, 'id'));
    const expires = String(Date.now() + buildLimits.uploadUrlMs);
    const query = new URLSearchParams({ expires, signature: signatureOf(templateId, hash, expires) });
    const url = `${originOf(request)}/templates/${templateId}/files/${hash}?${query.toString()}`;
    return reply.code(201).send({ present: (await catalog.uploads.find(templateId, hash)) !== undefined, url });
  });

  // In a scope of its own, where a body is left unread for the handler.
  void app.register((scope, _options, registered) => {
    scope.removeAllContentTypeParsers();
    scope.addContentTypeParser('*', (_request, _body, done) => done(null));
    // Clients send no API key here: the URL is the proof.
    scope.put(path, { config: { isPublic: true } }, async (request, reply) => {
      const templateId = paramOf(request, 'id');
      const hash = paramOf(request, 'hash');
      const proofSchema = z.object({ expires: z.string().default(''), signature: z.string().default('') });
      const { expires, signature } = parse(proofSchema, request.query);
      if (!sameSecret(signature, signatureOf(templateId, hash, expires)) || Number(expires) < Date.now()) {
        throw new CoppiceError('Forbidden', 'The upload URL is not valid, or has expired');
      }
      if (Number(request.headers['content-length']) > buildLimits.uploadBytes) {
        throw uploadTooLarge(buildLimits.uploadBytes);
      }
      if (arrivals >= buildLimits.uploadsAtOnce + buildLimits.uploadsWaiting) {
        throw new CoppiceError('Busy', `${buildLimits.uploadsWaiting} uploads are already waiting`);
      }
      arrivals++;
      try {
        await turns.runExclusive(() => {
          // A sender that stalls would keep its turn for ever.
          request.raw.setTimeout(idleMs, () => request.raw.destroy());
          const content = request.raw.iterator({ destroyOnReturn: false }) as AsyncIterable<Buffer>;
          return catalog.uploads.put(templateId, hash, content);
        });
      } finally {
        arrivals--;
      }
      return reply.code(200).send();
    });
    registered();
  });
}
