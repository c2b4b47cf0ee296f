//! Tells a peer that has vanished from one that is only slow.
//!
//! TCP keepalive runs only while all that was sent is acknowledged. Otherwise the kernel retransmits
//! for a quarter of an hour. `TCP_USER_TIMEOUT` would shorten that, but it also ends a live peer that
//! does not read. So some time after a write, the loop asks the kernel whether the peer still answers.
#![allow(unsafe_code)]

use socket2::Socket;
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::time::Duration;

/// How long after a write the loop looks at a connection, and then how often until all is acknowledged.
pub(crate) const LOOK_AFTER: Duration = Duration::from_millis(if cfg!(test) { 100 } else { 10_000 });
/// With `LOOK_AFTER`, it is within the two minutes that keepalive takes.
pub(crate) const LONGEST_SILENCE: Duration = Duration::from_secs(if cfg!(test) { 1 } else { 100 });
/// One packet may be lost on any network, and Linux itself ignores a probe that follows another too soon.
const UNANSWERED_TRIES: u8 = 2;

/// `None` for a Unix socket, whose peer cannot vanish.
fn tcp_info(socket: &Socket) -> Option<libc::tcp_info> {
    let (mut info, mut len) = (MaybeUninit::<libc::tcp_info>::zeroed(), size_of::<libc::tcp_info>() as libc::socklen_t);
    // SAFETY: the kernel writes at most `len` bytes to `info`, and any bytes are a valid `tcp_info`.
    unsafe {
        let (level, to) = (libc::IPPROTO_TCP, info.as_mut_ptr().cast());
        (libc::getsockopt(socket.as_raw_fd(), level, libc::TCP_INFO, to, &raw mut len) == 0).then(|| info.assume_init())
    }
}

/// Whether the peer has acknowledged nothing for `silence`, though the kernel keeps asking it to.
/// A peer that does not read still answers the probes of its closed window.
pub(crate) fn has_vanished(socket: &Socket, silence: Duration) -> bool {
    tcp_info(socket).is_some_and(|info| {
        let ignores_data =
            info.tcpi_retransmits >= UNANSWERED_TRIES && info.tcpi_last_data_sent < info.tcpi_last_ack_recv;
        (ignores_data || info.tcpi_probes >= UNANSWERED_TRIES)
            && Duration::from_millis(info.tcpi_last_ack_recv.into()) >= silence
    })
}
