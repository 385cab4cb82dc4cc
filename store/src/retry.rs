//! Which failures are worth another try, and what to tell the user about the rest.
//!
//! The library's messages quote request URLs and reply bodies, which can hold tokens. Ours are built from the
//! status, the error code and the innermost cause only.

use std::error::Error as StdError;
use std::io::ErrorKind;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use backon::{ExponentialBuilder, Retryable};
use futures::TryFutureExt;
use object_store::client::{HttpError, HttpErrorKind};
use object_store::{ClientOptions, RetryConfig};

use crate::error::{Error, NoCredentials, Result};
use crate::{Bucket, Place, Renewal, Store};

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
const PAUSES: ExponentialBuilder =
    ExponentialBuilder::new().with_min_delay(FIRST_PAUSE).with_max_delay(LONGEST_PAUSE).without_max_times();
/// How long a store that accepts connections may keep dropping them before its first answer.
const FIRST_CONTACT_PATIENCE: Duration = Duration::from_secs(5);
/// How long a denial may be that of credentials which have just been replaced.
const DENIAL_PATIENCE: Duration = Duration::from_secs(3);
/// Faults that pass although their status is 400 or 404.
const PASSING: [&str; 9] = [
    "BadDigest",
    "IncompleteBody",
    "KMS.ThrottlingException",
    "NoSuchUpload",
    "RequestLimitExceeded",
    "RequestTimeout",
    "Throttling",
    "ThrottlingException",
    "XAmzContentSHA256Mismatch",
];
const EXPIRED: [&str; 3] = ["ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired"];
/// What services say of a session or a key that is no longer there, and also of one that never was.
const UNKNOWN_KEY: [&str; 3] = ["InvalidAccessKeyId", "InvalidToken", "InvalidTokenId"];

enum Fault {
    Final(Error),
    /// Worth trying again until the request has failed for `patience`.
    Transient {
        cause: String,
        patience: Duration,
    },
    /// A refusal, unless credentials that are read again get past it.
    Denied(Error),
}

pub(super) fn client_options() -> ClientOptions {
    ClientOptions::new().with_timeout(Duration::from_secs(900)).with_read_timeout(Duration::from_secs(60))
}

/// The library only smooths over blips. Outages are ridden out one level up, which knows if the store ever answered.
pub(super) fn quick_retries() -> RetryConfig {
    RetryConfig { max_retries: 2, retry_timeout: Duration::from_secs(4), ..RetryConfig::default() }
}

impl Store {
    /// Runs a request until it succeeds, fails for good, or has failed for longer than our patience.
    pub(super) async fn retry<T, F>(&self, verb: &'static str, key: &str, request: impl Fn() -> F) -> Result<T>
    where
        F: Future<Output = object_store::Result<T>>,
    {
        let first_failure = OnceLock::new();
        let first_denial = OnceLock::new();
        let failing_for = || first_failure.get_or_init(Instant::now).elapsed();
        let attempt = || request().map_err(|error| self.diagnose(verb, self.url(key), &error));
        let is_worth_it = |fault: &Fault| match fault {
            Fault::Final(_) => false,
            Fault::Denied(_) => first_denial.get_or_init(Instant::now).elapsed() < DENIAL_PATIENCE,
            Fault::Transient { patience, .. } => {
                self.0.is_away.store(true, Relaxed);
                failing_for() < *patience
            }
        };
        let warn_once = |fault: &Fault, pause| {
            if let (Fault::Transient { cause, patience }, FIRST_PAUSE) = (fault, pause) {
                tracing::warn!(
                    "cannot {verb} {}: {cause}; trying again for up to {} s",
                    self.url(key),
                    patience.as_secs()
                );
            }
        };
        let outcome = attempt.retry(PAUSES).when(is_worth_it).notify(warn_once).await;
        if outcome.is_ok() {
            self.0.answered.store(true, Relaxed);
            self.0.accepted.store(true, Relaxed);
            self.0.is_away.store(false, Relaxed);
        }
        outcome.map_err(|fault| match fault {
            Fault::Final(error) | Fault::Denied(error) => error,
            Fault::Transient { cause, .. } => {
                let cause = format!("{cause}; gave up after {} s", failing_for().as_secs());
                Error::Unavailable { verb, url: self.url(key), cause }
            }
        })
    }

    fn diagnose(&self, verb: &'static str, url: String, error: &object_store::Error) -> Fault {
        let refused = |cause| Fault::Final(Error::Refused { verb, url: url.clone(), cause });
        let cause = root_cause(error);
        let Place::Bucket(bucket) = &self.0.place else {
            return find(error).map_or(refused(cause), |cause| Fault::Final(local_failure(verb, url.clone(), cause)));
        };
        let Bucket { endpoint, credentials, .. } = &**bucket;
        let server = endpoint.as_deref().unwrap_or("the store");
        let has_answered = self.0.answered.load(Relaxed);
        let patience = if has_answered { self.0.patience } else { self.0.patience.min(FIRST_CONTACT_PATIENCE) };
        // Credentials that have worked are waited for, whatever keeps them away.
        match no_credentials(error, credentials) {
            Some(failure) if failure.may_pass || self.0.accepted.load(Relaxed) => {
                return Fault::Transient { cause: failure.cause, patience };
            }
            Some(failure) => return refused(failure.cause),
            None => {}
        }
        let Some(Reply { status, code }) = Reply::of(error) else {
            let cause = match find::<HttpError>(error).map(HttpError::kind) {
                Some(HttpErrorKind::Connect | HttpErrorKind::Timeout) if !has_answered => {
                    let advice = format!("check the endpoint, that the server is up, and {credentials}");
                    let cause = format!("no answer from {server} ({cause}); {advice}");
                    return Fault::Final(Error::Unavailable { verb, url, cause });
                }
                Some(HttpErrorKind::Connect | HttpErrorKind::Timeout) => format!("no answer from {server} ({cause})"),
                Some(_) => format!("the connection to {server} broke ({cause})"),
                None if cause.contains("redirect") => {
                    return refused("the bucket is in another region; set AWS_REGION to the bucket's own".into());
                }
                None => format!("{server} gave an answer that makes no sense ({cause})"),
            };
            return Fault::Transient { cause, patience };
        };
        let answer = format!("{server} answered {}", format!("{status} {code}").trim_end());
        match (status, code.as_str()) {
            (_, "NoSuchBucket" | "ContainerNotFound" | "InvalidBucketName") => {
                refused(format!("the bucket does not exist ({answer}); check its name, or create it"))
            }
            (507, _) | (_, "QuotaExceeded" | "XMinioAdminBucketQuotaExceeded") => {
                Fault::Final(Error::Full { url, cause: format!("the store is full ({answer})") })
            }
            (_, "PathStyleRequestNotAllowed" | "SecondLevelDomainForbidden") => refused(format!(
                "{answer}, as it wants the bucket in the host name; set AWS_VIRTUAL_HOSTED_STYLE_REQUEST=true"
            )),
            (408 | 409 | 412 | 429 | 500 | 502.., _) => Fault::Transient { cause: answer, patience: self.0.patience },
            (_, code) if PASSING.contains(&code) => Fault::Transient { cause: answer, patience: self.0.patience },
            (400 | 401 | 403, _) => self.diagnose_denial(verb, url, bucket, &Reply { status, code }, answer),
            _ => refused(format!("{answer}; check the endpoint and {credentials}")),
        }
    }

    /// Tells credentials that have expired from those that are wrong. The answer to HEAD has only a status.
    fn diagnose_denial(
        &self,
        verb: &'static str,
        url: String,
        bucket: &Bucket,
        reply: &Reply,
        answer: String,
    ) -> Fault {
        let Bucket { credentials, renewal, .. } = bucket;
        let was_accepted = self.0.accepted.load(Relaxed);
        let code = reply.code.as_str();
        let is_unknown = reply.status == 401 || UNKNOWN_KEY.contains(&code) || (reply.status, code) == (400, "");
        let has_expired = EXPIRED.contains(&code) || (was_accepted && is_unknown);
        let refused = |cause| Error::Refused { verb, url: url.clone(), cause };
        let denial = refused(match reply.status {
            400 => format!("{answer}; check the endpoint and {credentials}"),
            _ => format!("access is denied ({answer}); check {credentials}"),
        });
        if let Renewal::Chain(chain) = renewal {
            chain.refused();
        }
        match renewal {
            Renewal::Never { expires: true } if has_expired => {
                let cause =
                    format!("AWS_SESSION_TOKEN has expired ({answer}); set a new one, or use a profile or a role");
                // A pod that starts again reads its Secret again.
                Fault::Final(if was_accepted { Error::Unavailable { verb, url, cause } } else { refused(cause) })
            }
            Renewal::Never { .. } => Fault::Final(denial),
            _ if has_expired => {
                let cause = format!("the credentials have expired ({answer}); renew them");
                match self.0.answered.load(Relaxed) {
                    true => Fault::Transient { cause, patience: self.0.patience },
                    false => Fault::Final(refused(cause)),
                }
            }
            _ if was_accepted => Fault::Denied(denial),
            _ => Fault::Final(denial),
        }
    }
}

/// A failure to get credentials, as opposed to one of the store. Google's and Azure's are known by the library's words.
fn no_credentials(error: &object_store::Error, advice: &str) -> Option<NoCredentials> {
    find(error).cloned().or_else(|| {
        causes(error).find(|cause| cause.to_string().starts_with("Error performing token request"))?;
        let status = Reply::of(error).map(|reply| reply.status);
        let what =
            status.map_or(format!("does not answer ({})", root_cause(error)), |status| format!("answered {status}"));
        let may_pass = status.is_none_or(|status| matches!(status, 408 | 410 | 429 | 500..));
        Some(NoCredentials {
            cause: format!("there are no credentials: their service {what}; check {advice}"),
            may_pass,
        })
    })
}

/// An HTTP error reply. The library keeps its type private, so this is read from the message.
struct Reply {
    status: u16,
    code: String,
}

impl Reply {
    fn of(error: &object_store::Error) -> Option<Reply> {
        let message = causes(error).last()?.to_string();
        let code_after = |mark: &str| -> String {
            let rest = message.split_once(mark).map_or("", |(_, rest)| rest);
            rest.chars().take_while(|&c| c.is_ascii_alphanumeric() || c == '.').take(64).collect()
        };
        // S3 answers a deletion with 200, and an error for each key.
        if message.starts_with("DeleteObjects request failed for key") {
            let code = code_after("(code: ");
            return Some(Reply { status: if code == "AccessDenied" { 403 } else { 500 }, code });
        }
        let status = message.split_once("status code: ")?.1.get(..3)?.parse().ok()?;
        Some(Reply { status, code: code_after("<Code>") })
    }
}

/// Whether the service, or a setting of the library, rules out this kind of request.
pub(super) fn is_not_implemented(error: &object_store::Error) -> bool {
    matches!(error, object_store::Error::NotImplemented { .. })
        || Reply::of(error).is_some_and(|reply| reply.status == 501 || reply.code == "NotImplemented")
}

/// Turns "no such object" into `None`, but leaves "no such bucket" an error.
pub(super) fn found<T>(outcome: object_store::Result<T>) -> object_store::Result<Option<T>> {
    let no_bucket = |reply: Reply| matches!(reply.code.as_str(), "NoSuchBucket" | "ContainerNotFound");
    match outcome {
        Err(error @ object_store::Error::NotFound { .. }) if !Reply::of(&error).is_some_and(no_bucket) => Ok(None),
        other => other.map(Some),
    }
}

pub(super) fn may_be_out_of_range(error: &object_store::Error) -> bool {
    let generic = matches!(error, object_store::Error::Generic { .. });
    generic && find::<HttpError>(error).is_none() && Reply::of(error).is_none_or(|reply| reply.status == 416)
}

pub(super) fn local_failure(verb: &'static str, url: String, error: &std::io::Error) -> Error {
    use ErrorKind::*;
    match error.kind() {
        PermissionDenied | ReadOnlyFilesystem | NotADirectory | IsADirectory | InvalidFilename | NotFound
        | AlreadyExists => Error::Refused { verb, url, cause: format!("{error}; check the path and its permissions") },
        StorageFull | QuotaExceeded | FileTooLarge => Error::Full { url, cause: error.to_string() },
        _ => Error::Unavailable { verb, url, cause: error.to_string() },
    }
}

pub(super) fn root_cause(error: &(dyn StdError + 'static)) -> String {
    causes(error).last().map(ToString::to_string).unwrap_or_default()
}

fn find<T: StdError + 'static>(error: &object_store::Error) -> Option<&T> {
    causes(error).find_map(|cause| cause.downcast_ref())
}

pub(super) fn causes<'a>(error: &'a (dyn StdError + 'static)) -> impl Iterator<Item = &'a (dyn StdError + 'static)> {
    std::iter::successors(Some(error), |&error| error.source())
}
