/** A template says with this variable that it runs a code interpreter, and on which port. */
export const interpreterPortVariable = 'COPPICE_INTERPRETER_PORT';

export function interpreterPortOf(variables: Readonly<Record<string, string>>): number | undefined {
  const port = Number(variables[interpreterPortVariable]);
  return Number.isInteger(port) && port >= 1 && port <= 65535 ? port : undefined;
}
