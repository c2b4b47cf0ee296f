//! `tmq token`.

use crate::Outcome;
use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;
use tmq::server::{Grant, Secret, parse_duration};

#[derive(clap::Args)]
pub(crate) struct Arguments {
    #[command(flatten)]
    grant: Grant,
    /// How long it lasts
    #[arg(long, value_name = "TIME", default_value = "1h", value_parser = parse_duration)]
    expires: Duration,
    /// The secret that the server has
    #[arg(long, env = "TMQ_JWT_SECRET", value_name = "SECRET", hide_env_values = true)]
    jwt_secret: Option<Secret>,
    /// A file with that secret
    #[arg(long, env = "TMQ_JWT_SECRET_FILE", value_name = "PATH")]
    jwt_secret_file: Option<PathBuf>,
    /// The private half of the server's --jwt-public-key, in PEM
    #[arg(long, env = "TMQ_JWT_PRIVATE_KEY", value_name = "PATH")]
    jwt_private_key: Option<PathBuf>,
}

pub(crate) fn run(Arguments { grant, expires, jwt_secret, jwt_secret_file, jwt_private_key }: Arguments) -> Outcome {
    if grant.publish.is_empty() && grant.subscribe.is_empty() && !grant.admin {
        return Err("the token would allow nothing; give --publish, --subscribe or --admin".into());
    }
    let token = grant.sign(expires, jwt_secret.as_ref(), jwt_secret_file.as_deref(), jwt_private_key.as_deref())?;
    Ok(writeln!(std::io::stdout(), "{token}")?)
}
