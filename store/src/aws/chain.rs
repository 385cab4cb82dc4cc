//! Credentials from the AWS SDK's default chain, read again before they expire and whenever they are refused.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant, SystemTime};

use aws_config::Region;
use aws_config::default_provider::credentials::DefaultCredentialsChain;
use aws_credential_types::Credentials;
use aws_credential_types::provider::ProvideCredentials;
use aws_credential_types::provider::error::CredentialsError;
use object_store::CredentialProvider;
use object_store::aws::AwsCredential;
use tokio::sync::Mutex;

use crate::error::NoCredentials;
use crate::retry::{causes, root_cause};

/// Credentials are renewed this long before they expire, or halfway there if that is later.
const MARGIN: Duration = Duration::from_secs(300);
/// However many requests fail, the source is asked no more often than this.
const BETWEEN_LOADS: Duration = Duration::from_secs(1);
/// Requests wait for a load, so it must end well within a lease's term.
const LOAD_TIMEOUT: Duration = Duration::from_secs(30);
/// The SDK calls this one final, but STS also gives it when it cannot fetch the issuer's keys in time.
const MAY_PASS: &str = "InvalidIdentityToken";

/// The credentials of this process.
pub(crate) struct Chain {
    region: Region,
    metadata_endpoint: Option<String>,
    last: Mutex<Option<Load>>,
    was_refused: AtomicBool,
}

struct Load {
    outcome: Result<Credentials, NoCredentials>,
    at: Instant,
    /// `None` for credentials that name no expiry.
    renew_after: Option<Duration>,
}

impl Chain {
    /// All stores of a process share one, so that each renewal is one request or one `credential_process`.
    pub fn shared(region: &str, metadata_endpoint: Option<String>) -> Arc<Chain> {
        static CHAIN: OnceLock<Arc<Chain>> = OnceLock::new();
        let region = Region::new(region.to_owned());
        let new = || Chain { region, metadata_endpoint, last: Mutex::default(), was_refused: false.into() };
        CHAIN.get_or_init(|| new().into()).clone()
    }

    /// The store has refused the credentials, so the next request reads them again.
    pub fn refused(&self) {
        self.was_refused.store(true, Relaxed);
    }

    async fn current(&self) -> Result<Credentials, NoCredentials> {
        let mut last = self.last.lock().await;
        let is_fresh = |load: &&Load| {
            let age = load.at.elapsed();
            age < BETWEEN_LOADS || (!self.was_refused.load(Relaxed) && load.renew_after.is_none_or(|due| age < due))
        };
        if let Some(load) = last.as_ref().filter(is_fresh) {
            return load.outcome.clone();
        }
        let was_refused = self.was_refused.swap(false, Relaxed);
        let is_valid = |earlier: &Credentials| !was_refused && time_left(earlier).is_some_and(|left| !left.is_zero());
        let earlier = last.as_ref().and_then(|load| load.outcome.clone().ok());
        let outcome = self.load().await.or_else(|failure| earlier.filter(is_valid).ok_or(failure));
        let renew_after = match &outcome {
            Ok(credentials) => time_left(credentials).map(|left| left.saturating_sub(MARGIN).max(left / 2)),
            Err(_) => Some(Duration::ZERO),
        };
        last.insert(Load { outcome, at: Instant::now(), renew_after }).outcome.clone()
    }

    /// A chain reads `~/.aws` only once, so each load makes a new one.
    async fn load(&self) -> Result<Credentials, NoCredentials> {
        let mut chain = DefaultCredentialsChain::builder().region(self.region.clone());
        if let Some(endpoint) = &self.metadata_endpoint {
            let wrong = |_| NoCredentials { cause: "AWS_METADATA_ENDPOINT must be a URL".into(), may_pass: false };
            chain = chain.imds_client(aws_config::imds::Client::builder().endpoint(endpoint).map_err(wrong)?.build());
        }
        let loaded = tokio::time::timeout(LOAD_TIMEOUT, async { chain.build().await.provide_credentials().await });
        let loaded = loaded.await.unwrap_or(Err(CredentialsError::provider_timed_out(LOAD_TIMEOUT)));
        loaded.map_err(|error| explain(&error))
    }
}

#[async_trait::async_trait]
impl CredentialProvider for Chain {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let failed = |source: NoCredentials| object_store::Error::Generic { store: "S3", source: source.into() };
        let credentials = self.current().await.map_err(failed)?;
        Ok(Arc::new(AwsCredential {
            key_id: credentials.access_key_id().into(),
            secret_key: credentials.secret_access_key().into(),
            token: credentials.session_token().map(String::from),
        }))
    }
}

impl std::fmt::Debug for Chain {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("Chain")
    }
}

fn time_left(credentials: &Credentials) -> Option<Duration> {
    Some(credentials.expiry()?.duration_since(SystemTime::now()).unwrap_or_default())
}

/// Of a service's answer only the code is told, and of a `credential_process` nothing that it printed.
fn explain(error: &CredentialsError) -> NoCredentials {
    if matches!(error, CredentialsError::CredentialsNotLoaded(_)) {
        let cure = "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, or give this machine a role";
        return NoCredentials { cause: format!("there are no AWS credentials; {cure}"), may_pass: false };
    }
    // A profile wraps the error of its source.
    let innermost = causes(error).filter_map(|cause| cause.downcast_ref()).last().unwrap_or(error);
    let code = error_code(error);
    let may_pass = match innermost {
        CredentialsError::ProviderError(_) | CredentialsError::ProviderTimedOut(_) | CredentialsError::Unhandled(_) => {
            true
        }
        _ => code.as_deref() == Some(MAY_PASS),
    };
    let root = root_cause(error);
    let cause = match code {
        _ if root.contains("external process") => "the profile's credential_process failed; run it to see why".into(),
        _ if matches!(innermost, CredentialsError::SourceExpired(_)) => {
            "the session has ended; run `aws sso login`".into()
        }
        Some(code) => format!("their service answered {code}; check the role or the profile"),
        None => format!("{root}; check the profile, and for SSO run `aws sso login`"),
    };
    NoCredentials { cause: format!("there are no AWS credentials: {cause}"), may_pass }
}

/// Each operation of STS and SSO has an error type of its own, but all show their metadata alike.
fn error_code(error: &CredentialsError) -> Option<String> {
    let text = format!("{error:?}");
    Some(text.split_once("code: Some(\"")?.1.chars().take_while(char::is_ascii_alphanumeric).take(64).collect())
}
