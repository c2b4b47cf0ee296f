// A TCP relay that breaks its connections, at once or at a chosen byte.

import { once } from 'node:events';
import { connect, createServer } from 'node:net';
import { setTimeout as sleep } from 'node:timers/promises';

/** @typedef {import('node:net').Socket} Socket */

/** A client gets this long to read what came before a cut. */
const READING_TIME = 100;

export class Relay {
  url = '';
  /** How many heartbeats have passed. */
  heartbeats = 0;
  /** How many connections it has refused. */
  refusals = 0;
  #isRefusing = false;
  /** @type {number | undefined} */
  #port;
  /** @type {Map<Socket, Socket | undefined>} Each client's socket, and the server's unless the client is waiting. */
  #links = new Map();
  /** @type {{ byte: number, count: number, extra: number, spring: () => void } | undefined} */
  #trap;
  #listener = createServer({ pauseOnConnect: true, noDelay: true }, (near) => this.#join(near.on('error', () => {})));

  /** @param {number} port */
  static async to(port) {
    const relay = new Relay();
    await once(relay.#listener.listen(0, '127.0.0.1').unref(), 'listening');
    relay.url = `http://127.0.0.1:${/** @type {import('node:net').AddressInfo} */ (relay.#listener.address()).port}`;
    relay.restore(port);
    return relay;
  }

  /**
   * Breaks every connection. New ones wait for `restore`.
   * @param {'reset' | 'close'} how Clients treat these differently.
   */
  cut(how) {
    this.#port = undefined;
    for (const [near, far] of this.#links) {
      if (!far) continue;
      this.#links.delete(near);
      far.destroy();
      if (how === 'reset') near.resetAndDestroy();
      else near.end();
    }
  }

  /**
   * Passes on what the server sends up to `extra` bytes after the `count`th `mark`, and then cuts.
   * @param {'reset' | 'close'} how
   * @param {string} mark One ASCII character, which no read or chunk can split.
   */
  async cutAfter(how, mark, { count = 1, extra = 0 } = {}) {
    await new Promise((resolve) => (this.#trap = { byte: mark.charCodeAt(0), count, extra, spring: () => resolve(undefined) }));
    await sleep(READING_TIME);
    this.cut(how);
  }

  /** Passes nothing more either way, and keeps every connection open, as a proxy does whose client has vanished. */
  silence() {
    this.#port = undefined;
    for (const [near, far] of this.#links) {
      near.unpipe().removeAllListeners('close');
      far?.removeAllListeners('data');
    }
  }

  /** After a cut, resets new connections until `restore`. */
  refuse() {
    this.#isRefusing = true;
  }

  /** @param {number} port */
  restore(port) {
    [this.#port, this.#isRefusing] = [port, false];
    for (const [near, far] of this.#links) if (!far) this.#join(near);
  }

  /** @param {Socket} near */
  #join(near) {
    if (this.#isRefusing) {
      this.refusals++;
      return void near.resetAndDestroy();
    }
    if (!this.#port) return void this.#links.set(near, undefined);
    const far = connect({ host: '127.0.0.1', port: this.#port, noDelay: true }).on('error', () => {});
    this.#links.set(near, far);
    near.on('close', () => this.#links.delete(near) && far.destroy()).pipe(far, { end: false });
    far.on('end', () => near.end()).on('data', (/** @type {Buffer} */ bytes) => {
      if (bytes.includes('heartbeat')) this.heartbeats++;
      const end = this.#findCut(bytes);
      near.write(bytes.subarray(0, end));
      if (end !== undefined) far.removeAllListeners('data');
    });
  }

  /** @param {Buffer} bytes */
  #findCut(bytes) {
    const trap = this.#trap;
    for (let at = 0; trap && at < bytes.length; at++) {
      if (trap.count === 0) trap.extra--;
      else if (bytes[at] === trap.byte) trap.count--;
      if (trap.count > 0 || trap.extra > 0) continue;
      this.#trap = undefined;
      trap.spring();
      return at + 1;
    }
    return undefined;
  }
}
