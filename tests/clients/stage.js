// Chromium, servers for it to talk to, and a relay that can be cut.

import { execFileSync, spawn } from 'node:child_process';
import { once } from 'node:events';
import { createServer as createSite } from 'node:http';
import { connect, createServer } from 'node:net';
import { createInterface } from 'node:readline';
import { chromium } from 'playwright-core';

export function launch(...args) {
  const executablePath = process.env.CHROMIUM ?? execFileSync('sh', ['-c', 'command -v chromium']).toString().trim();
  return chromium.launch({ executablePath, args });
}

export async function serve(...flags) {
  const child = spawn(process.env.TMQ, ['serve', '--http', '0', ...flags], { stdio: ['ignore', 'ignore', 'pipe'] });
  const [line] = await once(createInterface(child.stderr), 'line');
  const [url, port] = line.match(/https?:\/\/127.0.0.1:(\d+)/);
  return {
    url,
    port,
    line,
    post: (channel, body) => fetch(`${url}/channels/${encodeURIComponent(channel)}`, { method: 'POST', body }),
    stop: () => child.kill('SIGKILL') && once(child, 'exit'),
  };
}

async function listen(server) {
  await once(server.listen(0, '127.0.0.1').unref(), 'listening');
  return `http://127.0.0.1:${server.address().port}`;
}

/** Another origin, with an empty page. */
export const site = () => listen(createSite((_, response) => response.setHeader('Content-Type', 'text/html').end()));

/** Passes connections on to `relay.port`, and refuses them while it has none. */
export async function relay(port) {
  const sockets = new Set();
  const relay = {
    port,
    cut() {
      relay.port = undefined;
      sockets.forEach((socket) => socket.destroy());
    },
  };
  relay.url = await listen(createServer((near) => {
    if (!relay.port) return near.destroy();
    const far = connect(relay.port, '127.0.0.1');
    for (const [from, to] of [[near, far], [far, near]]) {
      sockets.add(from.on('error', () => {}).on('close', () => to.destroy()));
      from.pipe(to);
    }
  }));
  return relay;
}
