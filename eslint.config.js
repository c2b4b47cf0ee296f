import js from '@eslint/js';
import globals from 'globals';

export default [
  { ignores: ['target', '_build'] },
  js.configs.recommended,
  { files: ['src/**', 'tests/clients/browser.js', 'tests/clients/resume/page.js'], languageOptions: { globals: globals.browser } },
  { ignores: ['src/**'], languageOptions: { globals: { ...globals.node, Bun: 'readonly' } } },
];
