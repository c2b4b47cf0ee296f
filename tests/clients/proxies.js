// nginx and HAProxy, with the settings that docs/http.md gives.

import { spawn } from 'node:child_process';
import { existsSync, writeFileSync } from 'node:fs';
import { documented, eventually, scratchFolder } from './stage.js';

/** The tests have a network to themselves, and the kernel gives out no port this low. */
let nextPort = 20_000;

/** The server's address in the docs. */
const SERVER = '127.0.0.1:8080';

/** @type {Record<string, (from: string, to: string, folder: string) => { settings: string, flags: string[] }>} */
const PROXIES = {
  nginx(from, to, folder) {
    const paths = ['client_body', 'proxy', 'fastcgi', 'uwsgi', 'scgi'].map((kind) => `${kind}_temp_path ${kind};`).join('');
    const http = documented('nginx', 'listen 80;').replace('listen 80;', `listen ${from};`).replace(SERVER, to);
    return {
      settings: `daemon off; master_process off; user root root; pid pid; events {} http { access_log off; ${paths} ${http} }`,
      flags: ['-e', 'stderr', '-p', folder, '-c'],
    };
  },
  haproxy: (from, to) => ({
    settings: `global\n  maxconn 100\n${documented('haproxy', 'bind :80').replace('bind :80', `bind ${from}`).replace(SERVER, to)}`,
    flags: ['-q', '-f'],
  }),
};

/**
 * Starts a proxy in front of the server on `port`.
 * @param {string} name
 * @param {number} port
 */
export async function proxy(name, port) {
  const [own, folder, unpacked] = [nextPort++, scratchFolder(), `target/tools/debian/usr/sbin/${name}`];
  const { settings, flags } = PROXIES[name](`127.0.0.1:${own}`, `127.0.0.1:${port}`, folder);
  writeFileSync(`${folder}/settings`, settings);
  const child = spawn(existsSync(unpacked) ? unpacked : name, [...flags, `${folder}/settings`], { stdio: 'inherit' });
  const url = `http://127.0.0.1:${own}`;
  await eventually(`${name} answers`, () => fetch(`${url}/healthz`).then(({ ok }) => ok, () => false));
  return { url, port: own, stop: () => child.kill('SIGKILL') };
}
