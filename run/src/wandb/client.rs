//! The service's three kinds of request, each repeated until it succeeds or is refused.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use backon::{BlockingRetryable, ExponentialBuilder};
use bytes::Bytes;
use reqwest::header::{CONTENT_TYPE, RETRY_AFTER};
use reqwest::{Request, RequestBuilder, Url};
use serde_json::{Value, json};
use tokio::runtime::Runtime;

use super::account::Account;
use crate::error::{Error, Result};

const CONNECTING: Duration = Duration::from_secs(3);
const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// A user who waits for `sync` is told of a server that was never reached after this long.
const NEVER_REACHED: Duration = Duration::from_secs(5);
/// An upload may take this many times as long as another request.
const UPLOAD_TIMEOUTS: u32 = 10;
/// The official client repeats no request that gets one of these.
const REFUSALS: [u16; 10] = [400, 401, 402, 403, 404, CONFLICT, 410, 413, 422, 501];
const CONFLICT: u16 = 409;
/// Two clients that make a run at once conflict for a moment. Over this many tries, or 8 s, that has passed.
const CONFLICTS_OF_UPSERT: u32 = 4;
/// The service keeps the id of a deleted run, and says so with 409 or 400.
const DELETED: &str = "previously created and deleted";
const MAX_ANSWER_BYTES: usize = 32 << 20;
const QUOTED_CHARACTERS: usize = 300;

/// What a job and its uploader tell one another.
#[derive(Default)]
pub struct UploadFlags {
    pub has_ended: AtomicBool,
    pub is_unreachable: AtomicBool,
    /// Another process of the job uploads from now on.
    pub is_replaced: AtomicBool,
}

pub struct Client {
    account: Account,
    http: reqwest::Client,
    runtime: Runtime,
    /// How long one request is repeated.
    patience: Duration,
    flags: Arc<UploadFlags>,
    has_answered: Cell<bool>,
    /// How many more conflicts the request under way may outlast.
    conflicts_left: Cell<u32>,
}

struct Answer {
    status: u16,
    retry_after: Option<Duration>,
    body: Vec<u8>,
}

impl UploadFlags {
    /// Once the job has ended, only the shorter time is waited.
    pub fn pause(&self, usual: Duration, at_end: Duration) {
        let began = Instant::now();
        while began.elapsed() < if self.has_ended.load(Relaxed) { at_end } else { usual } {
            std::thread::sleep(Duration::from_millis(50));
        }
    }
}

impl Client {
    pub fn new(account: Account, patience: Duration, flags: Arc<UploadFlags>) -> Result<Client> {
        let unstarted = |cause: String| Error::Failed(format!("cannot start the client for W&B: {cause}"));
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let runtime = runtime.map_err(|error| unstarted(error.to_string()))?;
        let http = reqwest::Client::builder().user_agent(concat!("lockstep/", env!("CARGO_PKG_VERSION")));
        // Between requests nothing runs the connection, so nothing would notice that the server has closed it.
        let http = http.pool_max_idle_per_host(0).connect_timeout(CONNECTING).timeout(account.timeout).build();
        let http = http.map_err(|error| unstarted(cause(error)))?;
        Ok(Client { account, http, runtime, patience, flags, has_answered: false.into(), conflicts_left: 0.into() })
    }

    /// Where a person sees what is at this path.
    pub fn page(&self, path: &[&str]) -> String {
        self.url(path).as_str().replacen("://api.", "://", 1)
    }

    /// [`Client::graphql`] for the mutation that makes or updates a run, whose conflicts may pass.
    pub fn upsert(&self, query: &str, variables: Value) -> Result<Value> {
        self.conflicts_left.set(CONFLICTS_OF_UPSERT);
        let answer = self.graphql(query, variables);
        self.conflicts_left.set(0);
        answer
    }

    pub fn graphql(&self, query: &str, variables: Value) -> Result<Value> {
        let mut answer = self.post(&["graphql"], &json!({ "query": query, "variables": variables }))?;
        match answer["errors"][0]["message"].as_str() {
            Some(message) => Err(Error::BadInput(format!("W&B refuses the run: {}", self.quoted(message)))),
            None => Ok(answer["data"].take()),
        }
    }

    pub fn post(&self, path: &[&str], body: &Value) -> Result<Value> {
        let request = self.http.post(self.url(path)).basic_auth("api", Some(&self.account.key));
        let answer = self.send(request.header(CONTENT_TYPE, "application/json").body(body.to_string()))?;
        let foreign =
            |_| Error::BadInput(format!("{} does not answer as W&B does; check WANDB_BASE_URL", self.account.server));
        serde_json::from_slice(&answer).map_err(foreign)
    }

    /// The address is signed and may be another host's, so it does not get the key.
    pub fn upload(&self, address: &str, headers: &[&str], bytes: Bytes) -> Result<()> {
        let url = self.account.server.join(address).map_err(|_| Error::Failed("W&B gave no address for it".into()))?;
        let request = self.http.put(url).timeout(self.account.timeout * UPLOAD_TIMEOUTS).body(bytes);
        let headers = headers.iter().filter_map(|header| header.split_once(':'));
        self.send(headers.fold(request, |request, (name, value)| request.header(name, value))).map(drop)
    }

    fn url(&self, path: &[&str]) -> Url {
        let mut url = self.account.server.clone();
        url.path_segments_mut().expect("the server has a host").pop_if_empty().extend(path);
        url
    }

    /// Repeats the request, with exponential backoff, until it succeeds, is refused or patience runs out.
    fn send(&self, request: RequestBuilder) -> Result<Vec<u8>> {
        let request = request.build().map_err(|_| Error::Failed("W&B asked for a malformed request".into()))?;
        let backoff = ExponentialBuilder::new().with_min_delay(FIRST_PAUSE).with_max_delay(LONGEST_PAUSE);
        let began = Instant::now();
        let is_in_vain = || self.patience < Duration::MAX && !self.has_answered.get();
        let retry_after = Rc::new(Cell::new(None));
        let (asked, flags) = (retry_after.clone(), self.flags.clone());
        (|| self.send_once(&request, &retry_after))
            .retry(backoff.without_max_times())
            .sleep(move |pause| flags.pause(asked.get().unwrap_or(pause), asked.get().unwrap_or(FIRST_PAUSE)))
            .when(|error| {
                !error.is_bad_input() && began.elapsed() <= if is_in_vain() { NEVER_REACHED } else { self.patience }
            })
            .notify(|error, pause| {
                if pause == FIRST_PAUSE {
                    tracing::warn!("{error}; trying again");
                }
            })
            .call()
    }

    /// A refusal is [`Error::BadInput`]. Sets `retry_after` to the pause that the service asks for.
    fn send_once(&self, request: &Request, retry_after: &Cell<Option<Duration>>) -> Result<Vec<u8>> {
        crate::require!(!self.flags.is_replaced.load(Relaxed), "the job has another leader");
        let answer = self.runtime.block_on(exchange(&self.http, request.try_clone().expect("no body is a stream")));
        let is_unreachable = answer.as_ref().is_err_and(reqwest::Error::is_connect);
        self.flags.is_unreachable.store(is_unreachable, Relaxed);
        self.has_answered.set(self.has_answered.get() || !is_unreachable);
        retry_after.set(answer.as_ref().ok().and_then(|answer| Some(answer.retry_after?.min(LONGEST_PAUSE))));
        let problem = match answer {
            Ok(Answer { status: 200..300, body, .. }) => return Ok(body),
            Ok(Answer { status: CONFLICT, body, .. })
                if self.conflicts_left.get() > 0 && !String::from_utf8_lossy(&body).contains(DELETED) =>
            {
                self.conflicts_left.update(|left| left - 1);
                format!("it answers {CONFLICT}")
            }
            Ok(Answer { status, body, .. }) if REFUSALS.contains(&status) => return Err(self.refusal(status, &body)),
            Ok(Answer { status, .. }) => format!("it answers {status}"),
            Err(error) => cause(error),
        };
        Err(Error::Failed(format!("W&B at {} is not available: {problem}", self.account.server)))
    }

    fn refusal(&self, status: u16, body: &[u8]) -> Error {
        let (text, json) = (String::from_utf8_lossy(body), serde_json::from_slice(body).unwrap_or(Value::Null));
        let message = self.quoted(json["errors"][0]["message"].as_str().unwrap_or(&text));
        let cure = match status {
            401 => "check WANDB_API_KEY or ~/.netrc",
            _ if status == CONFLICT || message.contains(DELETED) => {
                "its id is taken, perhaps by a deleted run, so give another with `sync --id` or `wandb.id`"
            }
            _ => "check the entity, the project and WANDB_BASE_URL",
        };
        Error::BadInput(format!("W&B at {} refuses with {status}: {message}; {cure}", self.account.server))
    }

    /// The service's words, which might repeat the key.
    fn quoted(&self, text: &str) -> String {
        let text = text.replace(&self.account.key, "[key]").replace(char::is_control, " ");
        text.chars().take(QUOTED_CHARACTERS).collect()
    }
}

async fn exchange(http: &reqwest::Client, request: Request) -> reqwest::Result<Answer> {
    let mut response = http.execute(request).await?;
    let seconds = response.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await?.filter(|_| body.len() < MAX_ANSWER_BYTES) {
        body.extend(chunk);
    }
    Ok(Answer { status: response.status().as_u16(), retry_after: seconds.map(Duration::from_secs), body })
}

/// The root cause, without the URL, which may be signed.
fn cause(error: reqwest::Error) -> String {
    let error = error.without_url();
    let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
    causes.last().map(ToString::to_string).unwrap_or_default()
}
