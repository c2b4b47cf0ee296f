//! A TCP relay that can fail in the ways that networks do.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Mode {
    Pass,
    Delay,
    Refuse,
    /// Connections stay open, and those that were open meanwhile never carry anything again.
    Silence,
    /// Requests pass, and the connection breaks when one with `needle` in it has.
    BreakAfter(&'static [u8]),
    /// A reply with `needle` in it waits, with all that follows on its connection, until the mode changes.
    HoldReply(&'static [u8]),
}

pub struct Relay {
    pub address: SocketAddr,
    mode: Arc<Mutex<Mode>>,
}

fn carry(mut from: TcpStream, mut to: TcpStream, mode: &Mutex<Mode>, is_request: bool) {
    let (mut buffer, mut is_dead) = (vec![0; 1 << 16], false);
    while let Ok(len @ 1..) = from.read(&mut buffer) {
        let has = |needle: &[u8]| buffer[..len].windows(needle.len()).any(|it| it == needle);
        while !is_request && matches!(*mode.lock().unwrap(), Mode::HoldReply(needle) if has(needle)) {
            thread::sleep(std::time::Duration::from_millis(1));
        }
        let mode = *mode.lock().unwrap();
        is_dead |= mode == Mode::Silence;
        let breaks = matches!(mode, Mode::BreakAfter(needle) if is_request && has(needle));
        if mode == Mode::Delay {
            thread::sleep(std::time::Duration::from_millis(50));
        }
        if breaks {
            let _ = from.shutdown(Shutdown::Both);
        }
        if mode == Mode::Refuse || (!is_dead && to.write_all(&buffer[..len]).is_err()) {
            break;
        }
    }
    let _ = to.shutdown(Shutdown::Write);
}

impl Relay {
    /// Connections go to the targets in turn.
    pub fn to(targets: &[SocketAddr]) -> Self {
        let mut targets = Vec::from(targets).into_iter().cycle();
        let (listener, mode) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(Mutex::new(Mode::Pass)));
        let relay = Self { address: listener.local_addr().unwrap(), mode: mode.clone() };
        thread::spawn(move || {
            for near in listener.incoming().map(Result::unwrap).filter(|_| *mode.lock().unwrap() != Mode::Refuse) {
                let Ok(far) = TcpStream::connect(targets.next().unwrap()) else { return };
                for (from, to, is_request) in [(&near, &far, true), (&far, &near, false)] {
                    to.set_nodelay(true).unwrap();
                    let (from, to, mode) = (from.try_clone().unwrap(), to.try_clone().unwrap(), mode.clone());
                    thread::spawn(move || carry(from, to, &mode, is_request));
                }
            }
        });
        relay
    }

    pub fn set(&self, mode: Mode) {
        *self.mode.lock().unwrap() = mode;
    }
}
