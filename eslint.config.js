import js from '@eslint/js';
import { defineConfig } from 'eslint/config';
import globals from 'globals';
import typescript from 'typescript-eslint';

const folders = [
  'activities',
  'api',
  'cli',
  'client',
  'console',
  'domain',
  'host',
  'infra',
  'native',
  'storage',
  'workers',
  'workflows',
];

/** What each folder may import besides itself. `workers`, `cli` and `infra` wire the rest together. */
const layers = {
  domain: {},
  native: {},
  console: { types: ['domain'] },
  client: { values: ['domain'] },
  storage: { values: ['domain', 'native'] },
  host: { values: ['domain', 'storage', 'native'] },
  activities: { values: ['domain', 'host', 'storage'] },
  workflows: { values: ['domain'], types: ['activities'] },
  api: { values: ['domain', 'storage'], types: ['workflows'] },
};

const importRules = Object.entries(layers).map(([folder, { values = [], types = [] }]) => ({
  files: [`${folder}/**/*.ts`],
  rules: {
    '@typescript-eslint/no-restricted-imports': [
      'error',
      {
        patterns: folders
          .filter((other) => other !== folder && !values.includes(other))
          .map((other) => ({ regex: `^(\\.\\./)+${other}/`, allowTypeImports: types.includes(other) })),
      },
    ],
  },
}));

/** Ways to defeat the formatter, or to put several statements on one line. */
const crowding = [
  { selector: 'ObjectExpression > SpreadElement > ObjectExpression', message: 'Write these properties in place.' },
  {
    selector: 'VariableDeclarator[id.type=ArrayPattern][init.type=ArrayExpression]',
    message: 'Declare one variable in each statement.',
  },
  { selector: 'ReturnStatement > UnaryExpression[operator=void]', message: 'Make the call, then return.' },
];

/** Allowed in tests, where a callback often only records what it saw. */
const crowdingOfSource = [
  {
    selector: ':not(ExpressionStatement, ForStatement) > AssignmentExpression',
    message: 'Assign in a statement of its own.',
  },
  {
    selector: 'ForStatement > VariableDeclaration[declarations.length>1]',
    message: 'Declare the rest above the loop.',
  },
];

/** All the workflows of a worker share one copy of each module (workers/bundle-workflows.ts). */
const moduleState = ['Program', 'Program > ExportNamedDeclaration'].map((parent) => ({
  selector: `${parent} > VariableDeclaration[kind=let], ${parent} > * > VariableDeclarator > NewExpression`,
  message: 'A module of workflows may hold no state.',
}));

export default defineConfig(
  { ignores: ['dist', 'build', '**/gen'] },
  js.configs.recommended,
  {
    languageOptions: { globals: globals.node },
    rules: {
      curly: ['error', 'multi-line'],
      'one-var': ['error', 'never'],
      'no-sequences': ['error', { allowInParentheses: false }],
      'no-restricted-syntax': ['error', ...crowding],
    },
  },
  {
    files: ['**/*.ts'],
    extends: [typescript.configs.strictTypeChecked],
    languageOptions: {
      parserOptions: { project: ['tsconfig.json', 'tsconfig.scripts.json', 'console/tsconfig.json'] },
    },
    rules: {
      '@typescript-eslint/restrict-template-expressions': ['error', { allowNumber: true }],
      'no-nested-ternary': 'error',
      'no-restricted-syntax': ['error', ...crowding, ...crowdingOfSource],
      // These three forbid `Deferred<void>` and `() => void socket.destroy()`, which say what they mean.
      '@typescript-eslint/no-invalid-void-type': 'off',
      '@typescript-eslint/no-confusing-void-expression': 'off',
      '@typescript-eslint/no-meaningless-void-operator': 'off',
    },
  },
  {
    files: ['workflows/**/*.ts'],
    rules: { 'no-restricted-syntax': ['error', ...crowding, ...crowdingOfSource, ...moduleState] },
  },
  importRules,
);
