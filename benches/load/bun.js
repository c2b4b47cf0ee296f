// Bun's own publish and subscribe: /sub/NAME subscribes, and what comes over /pub/NAME is published.
const server = Bun.serve({
  hostname: '127.0.0.1',
  port: Number(process.argv[2]),
  fetch(request) {
    const [, role, channel] = new URL(request.url).pathname.split('/');
    server.upgrade(request, { data: { role, channel } });
  },
  websocket: {
    sendPings: false,
    backpressureLimit: 64 << 20,
    open: (socket) => socket.data.role === 'sub' && socket.subscribe(socket.data.channel),
    message: (socket, message) => server.publish(socket.data.channel, message),
  },
});
