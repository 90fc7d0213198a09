import { CoppiceError } from '../../domain/errors.js';
import { type Team, teamName } from '../../domain/teams/names.js';
import type { Template } from '../../domain/templates/template.js';
import type { Catalog } from '../../storage/catalog/catalog.js';

export const templateNotFound = (reference: string): CoppiceError =>
  new CoppiceError('TemplateNotFound', `Template '${reference}' not found`);

/** One of the team's own, or a published one. Whatever tag the reference has is ignored. */
export async function requireTemplate({ templates }: Catalog, reference: string, team: Team): Promise<Template> {
  const template = await templates.find(reference, team);
  if (!template) throw templateNotFound(reference);
  return template;
}

/** For a change, and for its builds, whose logs and uploads are not published with it. */
export async function requireOwnTemplate(catalog: Catalog, reference: string, team: Team): Promise<Template> {
  return requireOwner(await requireTemplate(catalog, reference, team), reference, team);
}

export function requireOwner(template: Template, reference: string, team: Team): Template {
  if (template.team === team) return template;
  throw new CoppiceError(
    'Forbidden',
    `Template '${reference}' is team ${teamName(template.team)}'s; others may only use it`,
  );
}
