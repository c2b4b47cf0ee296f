//! JSON Web Tokens: making them, and checking them.

use super::WRONG;
use super::claims::Claims;
use super::keys::{self, SUPPORTED};
use crate::server::config::{AccessOptions, Secret, parse_glob, read};
use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::{Algorithm, AlgorithmFamily, DecodingKey, EncodingKey, Header, Validation};
use serde::{Deserialize, Serialize};
use std::io;
use std::path::Path;
use std::time::{Duration, SystemTime};

/// A shorter secret could be guessed from any token, at leisure. RFC 7518 asks for this much.
const SHORTEST_SECRET: usize = 32;

/// What a token allows.
#[derive(clap::Args, Serialize, Deserialize, Debug, Clone, Default)]
#[serde(default)]
#[non_exhaustive]
pub struct Grant {
    /// Channels that it may publish to; may be repeated
    #[arg(long, value_name = "GLOB", value_parser = parse_glob)]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub publish: Vec<String>,

    /// Channels that it may subscribe to and replay; may be repeated
    #[arg(long, value_name = "GLOB", value_parser = parse_glob)]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub subscribe: Vec<String>,

    /// It may read metrics, and see and close other connections
    #[arg(long)]
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub admin: bool,

    /// The audience to name in it
    #[arg(long = "audience", value_name = "NAME")]
    #[serde(skip_serializing_if = "Option::is_none", skip_deserializing)]
    pub aud: Option<String>,
}

#[derive(Serialize)]
struct Payload {
    exp: u64,
    #[serde(flatten)]
    grant: Grant,
}

fn since_the_epoch() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

fn read_secret(given: Option<&Secret>, file: Option<&Path>) -> io::Result<Option<String>> {
    let secret = Secret::read(given, file, "--jwt-secret")?;
    if secret.as_ref().is_some_and(|secret| secret.len() < SHORTEST_SECRET) {
        let advice =
            format!("--jwt-secret must have at least {SHORTEST_SECRET} bytes; `openssl rand -hex 32` makes one");
        return Err(io::Error::other(advice));
    }
    Ok(secret)
}

impl Grant {
    /// A token that lasts for `life`, signed with the private key if there is one, or else the secret.
    pub fn sign(
        self,
        life: Duration,
        secret: Option<&Secret>,
        secret_file: Option<&Path>,
        private_key: Option<&Path>,
    ) -> io::Result<String> {
        let exp = since_the_epoch().saturating_add(life).as_secs_f64().ceil() as u64;
        let claims = Payload { exp, grant: self };
        let sign = |algorithm, key: EncodingKey| jsonwebtoken::encode(&Header::new(algorithm), &claims, &key);
        let Some(file) = private_key else {
            let secret = read_secret(secret, secret_file)?;
            let secret =
                secret.ok_or_else(|| io::Error::other("give --jwt-secret, --jwt-secret-file or --jwt-private-key"))?;
            return EncodingKey::from_secret(secret.as_bytes())
                .and_then(|key| sign(Algorithm::HS256, key))
                .map_err(io::Error::other);
        };
        let pem = read(file, "--jwt-private-key")?;
        let unusable = |cause: &str| io::Error::other(format!("--jwt-private-key {} {cause}", file.display()));
        if pem.matches("PRIVATE KEY-----").count() > 2 {
            return Err(unusable("has several keys; give only the one to sign with"));
        }
        let pem = pem.into_bytes();
        let keys = [
            (Algorithm::RS256, EncodingKey::from_rsa_pem(&pem)),
            (Algorithm::ES256, EncodingKey::from_ec_pem(&pem)),
            (Algorithm::ES384, EncodingKey::from_ec_pem(&pem)),
            (Algorithm::EdDSA, EncodingKey::from_ed_pem(&pem)),
        ];
        let token = keys.into_iter().find_map(|(algorithm, key)| sign(algorithm, key.ok()?).ok());
        token.ok_or_else(|| unusable(&format!("is not a private key in PEM (PKCS #8), for {SUPPORTED}")))
    }
}

pub(super) struct Verifier {
    keys: Vec<(DecodingKey, Validation)>,
    audience: Option<String>,
}

impl Verifier {
    pub(super) fn new(options: &AccessOptions) -> io::Result<Self> {
        let mut keys = Vec::new();
        if let Some(secret) = read_secret(options.jwt_secret.as_ref(), options.jwt_secret_file.as_deref())? {
            let key = DecodingKey::from_secret(secret.as_bytes()).map_err(io::Error::other)?;
            keys.push((key, AlgorithmFamily::Hmac.algorithms()));
        }
        if let Some(file) = &options.jwt_public_key {
            keys.extend(keys::read_public_keys(file)?);
        }
        if keys.is_empty() && options.jwt_audience.is_some() {
            return Err(io::Error::other("--jwt-audience needs --jwt-secret or --jwt-public-key"));
        }
        let with_rules = |(key, algorithms): keys::Key| {
            // The library checks the signature alone. It would refuse null claims, and round the expiry.
            let mut rules = Validation::default();
            (rules.algorithms, rules.validate_exp, rules.validate_aud) = (algorithms.into(), false, false);
            rules.required_spec_claims.clear();
            (key, rules)
        };
        let audience = options.jwt_audience.as_ref().map(|name| name.trim().into());
        Ok(Self { keys: keys.into_iter().map(with_rules).collect(), audience })
    }

    pub(super) fn has_keys(&self) -> bool {
        !self.keys.is_empty()
    }

    /// What a token allows, and for how long; or why it is refused.
    pub(super) fn verify(&self, token: &[u8]) -> Result<(Grant, Duration), String> {
        self.decode(token)?.check(self.audience.as_deref(), since_the_epoch())
    }

    fn decode(&self, token: &[u8]) -> Result<Claims, String> {
        let wrong = |cause: &str| format!("{WRONG}: {cause}");
        let algorithm = match jsonwebtoken::decode_header(token) {
            Ok(header) => header.alg,
            // This is `{"` in Base64, so it was meant as a token.
            Err(_) if token.starts_with(b"eyJ") => {
                return Err(wrong("the token is malformed, or its signature algorithm is not supported"));
            }
            Err(_) => return Err(WRONG.into()),
        };
        let mut cause = format!("the server has no key for a signature of kind {algorithm:?}");
        for (key, rules) in self.keys.iter().filter(|(_, rules)| rules.algorithms.contains(&algorithm)) {
            match jsonwebtoken::decode(token, key, rules).map_err(jsonwebtoken::errors::Error::into_kind) {
                Ok(decoded) => return Ok(decoded.claims),
                Err(ErrorKind::InvalidSignature) => cause = "the token's signature matches no key of the server".into(),
                Err(_) => return Err(wrong("the token's header, claims or signature are malformed")),
            }
        }
        Err(wrong(&cause))
    }
}
