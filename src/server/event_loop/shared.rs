//! What a server's event loops share.

use super::MAILBOX;
use super::mailbox::Mailbox;
use crate::Engine;
use crate::server::config::{Options, Sizes};
use crate::server::net::Certificate;
use crate::server::session::Services;
use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::task::Waker;

pub(crate) struct Shared {
    pub(crate) services: Services,
    pub(crate) certificate: Option<Certificate>,
    /// One for each loop.
    pub(crate) mailboxes: Vec<Arc<Mailbox>>,
    /// Connections that have been accepted and not closed.
    pub(super) open: AtomicUsize,
}

impl Shared {
    /// Also returns what each loop is to wait on.
    pub(crate) fn new(engine: &Engine, options: Options) -> io::Result<(Self, Vec<mio::Poll>)> {
        let sizes = Sizes::new(&options, engine.config())?;
        let polls = (0..sizes.threads).map(|_| mio::Poll::new()).collect::<io::Result<Vec<_>>>()?;
        let mailbox = |poll: &mio::Poll| Ok(Arc::new(Mailbox::new(mio::Waker::new(poll.registry(), MAILBOX)?)));
        let mailboxes = polls.iter().map(mailbox).collect::<io::Result<Vec<_>>>()?;
        let files = options.tls_cert.as_deref().zip(options.tls_key.as_deref());
        let certificate = files.map(|(chain, key)| Certificate::load(chain, key)).transpose()?;
        let wakers = Vec::from_iter(mailboxes.iter().cloned().map(Waker::from));
        let services = Services::new(engine, options, sizes, &wakers)?;
        Ok((Self { services, certificate, mailboxes, open: 0.into() }, polls))
    }
}
