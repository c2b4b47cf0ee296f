// Two socket.io servers, joined by each of its Redis adapters.
import assert from 'node:assert/strict';
import { once } from 'node:events';
import { createServer } from 'node:http';
import { createAdapter, createShardedAdapter } from '@socket.io/redis-adapter';
import { createClient } from 'redis';
import { Server } from 'socket.io';
import { io } from 'socket.io-client';

async function start(adapter) {
  const publisher = await createClient({ url: `redis://127.0.0.1:${process.argv[2]}` }).connect();
  const subscriber = await publisher.duplicate().connect();
  const http = createServer().listen(0, '127.0.0.1');
  await once(http, 'listening');
  const server = new Server(http, { adapter: adapter(publisher, subscriber) });
  server.on('connection', (socket) => socket.join('room'));
  const client = io(`http://127.0.0.1:${http.address().port}`, { transports: ['websocket'] });
  await once(client, 'connect');
  await subscriber.ping();
  return { server, client };
}

for (const adapter of [createAdapter, createShardedAdapter]) {
  const [here, there] = [await start(adapter), await start(adapter)];
  const seen = [];
  there.client.on('number', (n, bytes) => seen.push([n, bytes[0]]));
  there.client.on('question', (answer) => answer('there'));
  here.client.on('question', (answer) => answer('here'));
  // To a room and to everyone in turn, which are different channels.
  const sent = Array.from({ length: 500 }, (_, n) => [n, n % 256]);
  for (const [n, byte] of sent) (n % 2 ? here.server.to('room') : here.server).emit('number', n, Buffer.of(byte));
  assert.deepEqual((await here.server.timeout(30000).emitWithAck('question')).sort(), ['here', 'there']);
  assert.deepEqual(seen, sent);
  assert.equal((await here.server.in('room').fetchSockets()).length, 2);
}
process.exit(0);
