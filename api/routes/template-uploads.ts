/** The files that a build copies in. A client asks for a signed URL, and uploads to it. */
import type { FastifyRequest } from 'fastify';
import { z } from 'zod';
import { CoppiceError } from '../../domain/errors.js';
import { headerOf } from '../../domain/http/http.js';
import { buildLimits } from '../../domain/templates/build.js';
import { uploadTooLarge } from '../../storage/catalog/uploads.js';
import { withUnreadBodies } from '../bodies.js';
import { type Api, asInE2b, idParams } from '../declarations.js';
import type { Services } from '../services.js';
import { requireOwnTemplate } from '../templates/look-up.js';
import { hashSchema } from '../templates/recipe.js';
import { uploadIdleMs, UploadQueue } from '../upload-queue.js';

const path = '/templates/:id/files/:hash';

/** As the client reached this server, which may be through a proxy. */
function originOf({ raw, protocol, host }: FastifyRequest): string {
  const forwarded = (name: string) => headerOf(raw, `x-forwarded-${name}`)?.split(',')[0]?.trim();
  return `${forwarded('proto') ?? protocol}://${forwarded('host') ?? host}`;
}

export function templateUploadRoutes(app: Api, { catalog, keys }: Services): void {
  const uploads = new UploadQueue(buildLimits.uploadsAtOnce, buildLimits.uploadsWaiting);

  app.get(path, {
    schema: {
      summary: 'A signed URL for an upload',
      params: idParams.extend({ hash: hashSchema }),
      response: { 201: asInE2b },
    },
    async handler(request, reply) {
      const { id, hash } = request.params;
      const { templateId } = await requireOwnTemplate(catalog, id, request.team);
      const expires = String(Date.now() + buildLimits.uploadUrlMs);
      const query = new URLSearchParams({ expires, signature: keys.sign('upload', [templateId, hash, expires]) });
      const url = `${originOf(request)}/templates/${templateId}/files/${hash}?${query.toString()}`;
      return reply.code(201).send({ present: (await catalog.uploads.find(templateId, hash)) !== undefined, url });
    },
  });

  withUnreadBodies(app, (scope) => {
    scope.put(path, {
      // Clients send no API key here: the URL is the proof.
      config: { isPublic: true },
      schema: {
        summary: 'Upload to a signed URL',
        params: idParams.extend({ hash: z.string() }),
        querystring: z.object({ expires: z.string().default(''), signature: z.string().default('') }),
        takesArchive: true,
        response: { 200: asInE2b },
      },
      async handler({ params, query, headers, raw }, reply) {
        const { id: templateId, hash } = params;
        const { expires, signature } = query;
        if (!keys.hasSigned('upload', [templateId, hash, expires], signature) || Number(expires) < Date.now()) {
          throw new CoppiceError('Forbidden', 'The upload URL is not valid, or has expired');
        }
        if (Number(headers['content-length']) > buildLimits.uploadBytes) throw uploadTooLarge(buildLimits.uploadBytes);
        await uploads.run(() => {
          raw.setTimeout(uploadIdleMs, () => raw.destroy());
          const content = raw.iterator({ destroyOnReturn: false }) as AsyncIterable<Buffer>;
          return catalog.uploads.put(templateId, hash, content);
        });
        return reply.code(200).send();
      },
    });
  });
}
