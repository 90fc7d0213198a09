import { CoppiceError } from '../../domain/errors.js';
import type { Template } from '../../domain/templates/template.js';
import type { Catalog } from '../../storage/catalog/catalog.js';
import { splitReference } from '../../storage/catalog/templates.js';

export const templateNotFound = (reference: string): CoppiceError =>
  new CoppiceError('TemplateNotFound', `Template '${reference}' not found`);

/** Whatever tag the reference has is ignored. */
export async function requireTemplate({ templates }: Catalog, reference: string): Promise<Template> {
  const template = await templates.find(splitReference(reference).name);
  if (!template) throw templateNotFound(reference);
  return template;
}
