//! JSON Web Tokens: making them, and checking them.

use super::options::{AccessOptions, Secret, parse_glob};
use crate::server::failure::{Failure, Status};
use crate::server::options::read;
use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::{Algorithm, DecodingKey, EncodingKey, Header, Validation};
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

#[derive(Serialize, Deserialize)]
struct Claims {
    exp: serde_json::Number,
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

fn unusable(flag: &str, file: &Path, half: &str) -> io::Error {
    io::Error::other(format!("{flag} {} is not a {half} key in PEM, for RSA, P-256, P-384 or Ed25519", file.display()))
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
        let claims = Claims { exp: exp.into(), grant: self };
        let sign = |algorithm, key: EncodingKey| jsonwebtoken::encode(&Header::new(algorithm), &claims, &key);
        let Some(file) = private_key else {
            let secret = read_secret(secret, secret_file)?;
            let secret =
                secret.ok_or_else(|| io::Error::other("give --jwt-secret, --jwt-secret-file or --jwt-private-key"))?;
            return EncodingKey::from_secret(secret.as_bytes())
                .and_then(|key| sign(Algorithm::HS256, key))
                .map_err(io::Error::other);
        };
        let pem = read(file, "--jwt-private-key")?.into_bytes();
        let keys = [
            (Algorithm::RS256, EncodingKey::from_rsa_pem(&pem)),
            (Algorithm::ES256, EncodingKey::from_ec_pem(&pem)),
            (Algorithm::ES384, EncodingKey::from_ec_pem(&pem)),
            (Algorithm::EdDSA, EncodingKey::from_ed_pem(&pem)),
        ];
        let token = keys.into_iter().find_map(|(algorithm, key)| sign(algorithm, key.ok()?).ok());
        token.ok_or_else(|| unusable("--jwt-private-key", file, "private (PKCS #8)"))
    }
}

/// Each key, with the algorithms that are its own. A token cannot choose another.
pub(super) struct Verifier(Vec<(DecodingKey, Validation)>);

impl Verifier {
    pub(super) fn new(options: &AccessOptions) -> io::Result<Option<Self>> {
        let secret = read_secret(options.jwt_secret.as_ref(), options.jwt_secret_file.as_deref())?;
        let mut keys = Vec::from_iter(
            secret.map(|secret| DecodingKey::from_secret(secret.as_bytes())).transpose().map_err(io::Error::other)?,
        );
        if let Some(file) = &options.jwt_public_key {
            let pem = read(file, "--jwt-public-key")?;
            let readers = [DecodingKey::from_rsa_pem, DecodingKey::from_ec_pem, DecodingKey::from_ed_pem];
            let key =
                readers.iter().find_map(|read| read(pem.as_bytes()).ok()).filter(|_| !pem.contains("PRIVATE KEY"));
            keys.push(key.ok_or_else(|| unusable("--jwt-public-key", file, "public"))?);
        }
        if keys.is_empty() && options.jwt_audience.is_some() {
            return Err(io::Error::other("--jwt-audience needs --jwt-secret or --jwt-public-key"));
        }
        let with_rules = |key: DecodingKey| {
            let mut rules = Validation::new_for_family(key.family());
            // The expiry is checked below, to less than a second. The leeway is for `nbf` alone.
            (rules.validate_exp, rules.validate_nbf) = (false, true);
            rules.required_spec_claims.clear();
            if let Some(audience) = &options.jwt_audience {
                rules.set_audience(&[audience.trim()]);
                rules.set_required_spec_claims(&["aud"]);
            }
            (key, rules)
        };
        Ok((!keys.is_empty()).then(|| Self(keys.into_iter().map(with_rules).collect())))
    }

    /// What a token allows, and for how long. A failure has a cause only if the token is one of ours.
    pub(super) fn verify(&self, token: &[u8]) -> Result<(Grant, Duration), Option<Failure>> {
        let algorithm = jsonwebtoken::decode_header(token).map_err(|_| None)?.alg;
        let (key, rules) = self.0.iter().find(|(_, rules)| rules.algorithms.contains(&algorithm)).ok_or(None)?;
        let refusal = |cause: &str| Some(Status::Unauthenticated.because(format_args!("the token {cause}")));
        let decoded = jsonwebtoken::decode::<Claims>(token, key, rules).map_err(|error| match error.kind() {
            ErrorKind::ImmatureSignature => refusal("is not valid yet"),
            ErrorKind::InvalidAudience | ErrorKind::MissingRequiredClaim(_) => {
                refusal("is for another audience than --jwt-audience")
            }
            ErrorKind::Json(_) => refusal("must have a number exp, and lists of globs as publish and subscribe"),
            _ => None,
        })?;
        let Claims { exp, grant } = decoded.claims;
        match exp.as_f64().unwrap_or_default() - since_the_epoch().as_secs_f64() {
            ..=0.0 => Err(refusal("has expired")),
            left => Ok((grant, Duration::try_from_secs_f64(left).unwrap_or(Duration::MAX))),
        }
    }
}
