/** Keeps secrets out of text that is logged or shown, and out of programs that have no use for them. */
type Variables = Readonly<Record<string, string | undefined>>;

const secretName = /^((COPPICE|AWS|E2B)_(.*_)?(SECRET|KEY|PASSWORD|TOKEN)|OTEL_.*_HEADERS)$/;
/** Anything shorter would also match ordinary words. */
const minSecretLength = 8;
/** From the slashes to the last `@` of the authority. */
const loginInUrl = /(?<=:\/\/)[^\s/?#"\\]{1,1024}@/g;
const hidden = '[hidden]';

const known = new Set<string>();

/** Makes `hideSecrets` know the secrets among these. Those in the process's own variables are always known. */
export function learnSecrets(variables: Variables): void {
  for (const [name, value = ''] of Object.entries(variables)) {
    if (!secretName.test(name)) continue;
    for (const secret of name === 'COPPICE_API_KEY' ? value.split(',') : [value]) {
      if (secret.length >= minSecretLength) known.add(secret).add(JSON.stringify(secret).slice(1, -1));
    }
  }
}

learnSecrets(process.env);

/** Hides each known secret, and the login in any URL. JSON stays JSON. */
export function hideSecrets(text: string): string {
  let safe = text;
  for (const secret of known) safe = safe.replaceAll(secret, hidden);
  return safe.replace(loginInUrl, `${hidden}@`);
}

export const withoutSecrets = (variables: Variables): Variables =>
  Object.fromEntries(Object.entries(variables).filter(([name]) => !secretName.test(name)));
