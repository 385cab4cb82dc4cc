//! Which server, and the key to it, from where the official client takes them.

use std::time::Duration;

use netrc::Netrc;
use reqwest::Url;

use super::settings::{Settings, server};
use crate::error::{Error, Result};

const TIMEOUT: Duration = Duration::from_secs(20);

pub struct Account {
    pub server: Url,
    pub key: String,
    /// The time-out of one request.
    pub timeout: Duration,
}

impl Account {
    pub fn of(settings: &Settings) -> Result<Account> {
        let server = server(settings)?;
        let key = settings.get("WANDB_API_KEY").map_or_else(|| key_in_netrc(server.authority()), Ok)?;
        let seconds = settings.get("WANDB_HTTP_TIMEOUT").and_then(|text| text.parse::<f64>().ok());
        let timeout = seconds.filter(|seconds| (0.1..1e5).contains(seconds)).map_or(TIMEOUT, Duration::from_secs_f64);
        Ok(Account { server, key, timeout })
    }
}

fn key_in_netrc(machine: &str) -> Result<String> {
    let missing = |cause: String| {
        Error::BadInput(format!("there is no W&B key: {cause}; set WANDB_API_KEY, or run `wandb login`"))
    };
    let file = Netrc::get_file().filter(|file| file.exists()).ok_or_else(|| missing("there is no ~/.netrc".into()))?;
    // The parser's own message may quote a password.
    let netrc =
        Netrc::from_file(&file).map_err(|_| missing(format!("{} is not a readable netrc file", file.display())))?;
    let key = netrc.hosts.get(machine).map(|entry| entry.password.clone()).filter(|key| !key.is_empty());
    key.ok_or_else(|| missing(format!("{} has no password for the machine {machine}", file.display())))
}
