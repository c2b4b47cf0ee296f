//! The public keys that verify tokens. A key that could verify nothing is refused when it is read.

use crate::server::config::read;
use aws_lc_rs::signature::{
    ECDSA_P256_SHA256_FIXED, ECDSA_P384_SHA384_FIXED, ED25519, ParsedPublicKey, RsaParameters, VerificationAlgorithm,
};
use jsonwebtoken::{Algorithm, AlgorithmFamily, DecodingKey};
use std::io;
use std::path::Path;

pub(super) const SUPPORTED: &str = "RSA of 2048 to 8192 bits, P-256, P-384 or Ed25519";

/// A key, with the algorithms that are its own. A token cannot choose another.
pub(super) type Key = (DecodingKey, &'static [Algorithm]);

pub(super) fn read_public_keys(file: &Path) -> io::Result<Vec<Key>> {
    let text = read(file, "--jwt-public-key")?;
    let refusal = |cause: String| io::Error::other(format!("--jwt-public-key {} {cause}", file.display()));
    let blocks = pem::parse_many(&text).unwrap_or_default();
    // The parser passes over a block that is cut short.
    if blocks.is_empty()
        || [text.matches("-----BEGIN"), text.matches("-----END")].map(Iterator::count) != [blocks.len(); 2]
    {
        return Err(refusal("is not in PEM, or has a key that is damaged or cut short".into()));
    }
    let parse = |(index, block)| {
        public_key(block)
            .map_err(|cause| refusal(format!("is unusable: key {} of {} {cause}", index + 1, blocks.len())))
    };
    blocks.iter().enumerate().map(parse).collect()
}

fn public_key(block: &pem::Pem) -> Result<Key, String> {
    if !["PUBLIC KEY", "RSA PUBLIC KEY", "CERTIFICATE"].contains(&block.tag()) {
        return Err("is not a public key; `openssl pkey -pubout` gives the public half of a private one".into());
    }
    let unsupported = || format!("is of an unsupported kind; use {SUPPORTED}");
    let (readers, text) =
        ([DecodingKey::from_rsa_pem, DecodingKey::from_ec_pem, DecodingKey::from_ed_pem], pem::encode(block));
    let key = readers.iter().find_map(|read| read(text.as_bytes()).ok()).ok_or_else(unsupported)?;
    let bytes = key.try_get_as_bytes().map_err(|_| unsupported())?;
    // A whole block names its curve, which a compressed point alone does not.
    let encoded = if block.tag() == "PUBLIC KEY" { block.contents() } else { bytes };
    let suits = |algorithm: &'static dyn VerificationAlgorithm| ParsedPublicKey::new(algorithm, encoded).is_ok();
    let algorithms: &[_] = match key.family() {
        AlgorithmFamily::Rsa => match RsaParameters::public_modulus_len(bytes).map_err(|_| unsupported())? {
            2048..=8192 => AlgorithmFamily::Rsa.algorithms(),
            bits => return Err(format!("is RSA of {bits} bits; use {SUPPORTED}")),
        },
        AlgorithmFamily::Ec if suits(&ECDSA_P256_SHA256_FIXED) => &[Algorithm::ES256],
        AlgorithmFamily::Ec if suits(&ECDSA_P384_SHA384_FIXED) => &[Algorithm::ES384],
        AlgorithmFamily::Ed if suits(&ED25519) => &[Algorithm::EdDSA],
        _ => return Err(unsupported()),
    };
    Ok((key, algorithms))
}
