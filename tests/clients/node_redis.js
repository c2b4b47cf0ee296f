import assert from 'node:assert/strict';
import { once } from 'node:events';
import { Redis } from 'ioredis';
import { createClient } from 'redis';

const url = `redis://127.0.0.1:${process.argv[2]}`;
const numbers = Array.from({ length: 1000 }, (_, n) => String(n));

for (const RESP of [2, 3]) {
  const publisher = await createClient({ url, RESP, name: 'tests' }).connect();
  const subscriber = await publisher.duplicate().connect();
  const seen = { channel: [], pattern: [], shard: [] };
  await subscriber.subscribe('a', (message) => seen.channel.push(message));
  await subscriber.pSubscribe('a*', (message) => seen.pattern.push(message));
  await subscriber.sSubscribe('a', (message) => seen.shard.push(message));
  const counts = await Promise.all(numbers.flatMap((n) => [publisher.publish('a', n), publisher.sPublish('a', n)]));
  assert.deepEqual(counts, numbers.flatMap(() => [2, 1]));
  assert.deepEqual(await publisher.multi().publish('b', '').ping().exec(), [0, 'PONG']);
  await subscriber.unsubscribe();
  assert.deepEqual(seen, { channel: numbers, pattern: numbers, shard: numbers });
  await Promise.all([subscriber.pUnsubscribe(), subscriber.sUnsubscribe()]);
  await Promise.all([publisher.close(), subscriber.close()]);
}

const [publisher, subscriber] = [new Redis(url), new Redis(url)];
await subscriber.subscribe('c');
const received = once(subscriber, 'message');
assert.equal(await publisher.publish('c', 'hello'), 1);
assert.deepEqual(await received, ['c', 'hello']);
await Promise.all([publisher.quit(), subscriber.quit()]);
