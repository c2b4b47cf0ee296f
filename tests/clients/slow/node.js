// A node-redis or ioredis subscriber, for tests/server/loss_notice.rs.
//
// Usage: node.js PORT node-redis|ioredis 2|3 channel|pattern [no-listener] [opt-in]

import { Redis } from 'ioredis';
import { createClient } from 'redis';

const [port, library, version, kind, ...extras] = process.argv.slice(2);
const url = `redis://127.0.0.1:${port}`;
const protocol = version === '2' ? 2 : 3;
const NOTICES = '__tmq__:gap';

/**
 * @param {string} payload
 * @param {string} channel
 */
function handle(payload, channel) {
  if (channel === NOTICES) console.log('notice', payload);
  else if (payload === 'end') process.stdout.write('', () => process.exit());
  else console.log('message', JSON.parse(payload));
}

/** @param {import('node:events').EventEmitter} client */
function listenForErrors(client) {
  if (!extras.includes('no-listener')) client.on('error', (error) => console.log('error', error.message));
}

if (library === 'ioredis') {
  const client = new Redis(url, { protocol });
  listenForErrors(client);
  client.on('message', (channel, payload) => handle(payload, channel));
  client.on('pmessage', (_, channel, payload) => handle(payload, channel));
  if (extras.includes('opt-in')) await client.subscribe(NOTICES);
  await (kind === 'pattern' ? client.psubscribe('news*') : client.subscribe('news'));
} else {
  const client = createClient({ url, RESP: protocol });
  listenForErrors(client);
  await client.connect();
  if (extras.includes('opt-in')) await client.subscribe(NOTICES, handle);
  await (kind === 'pattern' ? client.pSubscribe('news*', handle) : client.subscribe('news', handle));
}
console.log('subscribed');
