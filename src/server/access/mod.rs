//! Who may do what. `session/rights.rs` asks, for every protocol.

mod claims;
mod keys;
mod token;

pub use token::Grant;

use crate::server::config::{AccessOptions, Secret};
use crate::server::failure::{Outcome, Status};
use crate::{Name, Topic, glob_covers, glob_matches};
use aws_lc_rs::constant_time::verify_slices_are_equal;
use aws_lc_rs::digest::{Digest, SHA256, digest};
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};
use token::Verifier;

/// How a refusal starts if the credentials are not this server's, and so may be a guess.
pub(crate) const WRONG: &str = "the password or token is wrong";

#[derive(Default)]
pub(crate) struct Rights {
    publish: Vec<String>,
    subscribe: Vec<String>,
    /// It may see the server's metrics, and see and close other connections.
    pub(crate) is_admin: bool,
    /// It has shown credentials, or none are needed.
    pub(crate) is_authenticated: bool,
    expires: Option<Instant>,
    /// The token that gave these, so that a connection which repeats it is spared the check.
    proof: Option<Digest>,
}

impl Rights {
    #[inline]
    pub(crate) fn may_publish(&self, channel: Name<'_>) -> bool {
        self.publish
            .iter()
            .any(|glob| matches!(glob.as_bytes(), [b'*']) || glob_matches(glob.as_bytes(), channel.bytes))
    }

    /// A pattern is allowed only if all that it could ever match is.
    pub(crate) fn may_subscribe(&self, topic: Topic<'_>) -> bool {
        let allows = if matches!(topic, Topic::Pattern(_)) { glob_covers } else { glob_matches };
        self.subscribe.iter().any(|glob| glob == "*" || allows(glob.as_bytes(), topic.bytes()))
    }

    pub(crate) fn are_none(&self) -> bool {
        !self.is_authenticated && self.subscribe.is_empty()
    }

    /// When a connection that gets these `now` must end.
    pub(crate) fn end(&self, now: Instant, anonymous_timeout: Duration) -> Option<Instant> {
        if self.is_authenticated { self.expires } else { Some(now + anonymous_timeout) }
    }
}

pub(crate) struct Access {
    /// Digests have one length, so comparing them does not give the password's away.
    password: Option<Digest>,
    verifier: Verifier,
    pub(crate) anyones: Arc<Rights>,
    all: Arc<Rights>,
}

fn same(known: Option<&Digest>, given: &Digest) -> bool {
    known.is_some_and(|known| verify_slices_are_equal(known.as_ref(), given.as_ref()).is_ok())
}

impl Access {
    pub(crate) fn new(options: &AccessOptions) -> io::Result<Self> {
        let password = Secret::read(options.password.as_ref(), options.password_file.as_deref(), "--password")?;
        let password = password.map(|password| digest(&SHA256, password.as_bytes()));
        let verifier = Verifier::new(options)?;
        let (publish, subscribe) = (vec!["*".into()], vec!["*".into()]);
        let all = Arc::new(Rights { publish, subscribe, is_admin: true, is_authenticated: true, ..Rights::default() });
        let is_open = password.is_none() && !verifier.has_keys() && options.public.is_empty();
        let public = || Arc::new(Rights { subscribe: options.public.clone(), ..Rights::default() });
        Ok(Self { password, verifier, anyones: if is_open { Arc::clone(&all) } else { public() }, all })
    }

    pub(crate) fn has_credentials(&self) -> bool {
        self.password.is_some() || self.verifier.has_keys()
    }

    /// What `proof` gives to a connection that has `current`. A server without credentials ignores it.
    pub(crate) fn rights(&self, proof: Option<&[u8]>, current: &Arc<Rights>) -> Outcome<Arc<Rights>> {
        let Some(proof) = proof.filter(|_| self.has_credentials()) else { return Ok(Arc::clone(&self.anyones)) };
        let given = digest(&SHA256, proof);
        if same(self.password.as_ref(), &given) {
            return Ok(Arc::clone(&self.all));
        }
        if same(current.proof.as_ref(), &given) && current.expires.is_none_or(|end| Instant::now() < end) {
            return Ok(Arc::clone(current));
        }
        let (grant, left) = self.verifier.verify(proof).map_err(|cause| Status::Unauthenticated.because(cause))?;
        Ok(Arc::new(Rights {
            publish: grant.publish,
            subscribe: [grant.subscribe, self.anyones.subscribe.clone()].concat(),
            is_admin: grant.admin,
            is_authenticated: true,
            expires: Instant::now().checked_add(left),
            proof: Some(given),
        }))
    }
}
