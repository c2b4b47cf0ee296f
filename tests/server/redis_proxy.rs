//! A proxy that speaks the Redis protocol, as managed services put one in front of their servers.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

pub struct RedisProxy {
    pub address: SocketAddr,
    target: Arc<Mutex<SocketAddr>>,
}

/// Appends one RESP2 value to `to`.
fn read_value(from: &mut impl BufRead, to: &mut Vec<u8>) -> io::Result<()> {
    let start = to.len();
    from.read_until(b'\n', to)?;
    let (&kind, rest) = to[start..].split_first().ok_or(io::ErrorKind::UnexpectedEof)?;
    match (kind, String::from_utf8_lossy(rest).trim().parse::<u64>()) {
        (b'$', Ok(len)) => from.take(len + 2).read_to_end(to).map(drop),
        (b'*', Ok(len)) => (0..len).try_for_each(|_| read_value(from, to)),
        _ => Ok(()),
    }
}

fn serve(near: TcpStream, target: &Mutex<SocketAddr>, edit: fn(&mut [u8], bool)) -> io::Result<()> {
    near.set_nodelay(true)?;
    let (mut near, mut far) = (BufReader::new(near), None);
    loop {
        let (mut request, mut reply) = (Vec::new(), Vec::new());
        read_value(&mut near, &mut request)?;
        edit(&mut request, true);
        let address = *target.lock().unwrap();
        if far.as_ref().is_none_or(|(connected, _)| *connected != address) {
            far = Some((address, BufReader::new(TcpStream::connect(address)?)));
        }
        let (_, server) = far.as_mut().unwrap();
        server.get_mut().write_all(&request)?;
        read_value(server, &mut reply)?;
        edit(&mut reply, false);
        near.get_mut().write_all(&reply)?;
    }
}

impl RedisProxy {
    /// `edit` may change each value, and is told whether it is a request.
    pub fn to(target: SocketAddr, edit: fn(&mut [u8], bool)) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let proxy = Self { address: listener.local_addr().unwrap(), target: Arc::new(Mutex::new(target)) };
        let target = proxy.target.clone();
        thread::spawn(move || {
            for near in listener.incoming().map(Result::unwrap) {
                let target = target.clone();
                thread::spawn(move || serve(near, &target, edit));
            }
        });
        proxy
    }

    /// Sends later requests to another server. Clients' connections stay open.
    pub fn fail_over(&self, target: SocketAddr) {
        *self.target.lock().unwrap() = target;
    }
}
