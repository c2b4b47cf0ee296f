//! What the kernel allows: a server with no features, which writes each publish to every subscriber.
//! It understands only this benchmark's requests, one at a time.

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use std::io::{Read, Write};
use std::net::TcpListener;
use std::os::fd::AsRawFd;

pub fn serve(address: &str) -> ! {
    let (listener, mut poll, mut events) =
        (TcpListener::bind(address).unwrap(), Poll::new().unwrap(), Events::with_capacity(64));
    poll.registry().register(&mut SourceFd(&listener.as_raw_fd()), Token(usize::MAX), Interest::READABLE).unwrap();
    listener.set_nonblocking(true).unwrap();
    let (mut sockets, mut subscribers, mut input) = (Vec::new(), Vec::<usize>::new(), vec![0; 1 << 16]);
    loop {
        poll.poll(&mut events, None).unwrap();
        for Token(key) in events.iter().map(|event| event.token()) {
            let Some(mut socket) = sockets.get(key) else {
                while let Ok((socket, _)) = listener.accept() {
                    socket.set_nodelay(true).unwrap();
                    poll.registry()
                        .register(&mut SourceFd(&socket.as_raw_fd()), Token(sockets.len()), Interest::READABLE)
                        .unwrap();
                    sockets.push(socket);
                }
                continue;
            };
            let len = Read::read(&mut socket, &mut input).unwrap_or(0);
            let _ = socket.write_all(b":1\r\n");
            if input[..len].starts_with(b"*2") {
                subscribers.push(key);
            } else if len > 0 {
                subscribers.iter().for_each(|&key| _ = (&sockets[key]).write_all(&input[..len]));
            }
        }
    }
}
