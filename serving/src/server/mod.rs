//! openpi's protocol: msgpack over a websocket. Each connection has a thread that reads and checks its requests, and
//! one thread runs the policy for all of them.

mod array;
mod connection;
mod door;
mod message;
mod reply;
mod request;

use std::collections::{HashMap, VecDeque};
use std::net::{SocketAddr, TcpListener, ToSocketAddrs};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Instant;

use lockstep_dataset::require;

use crate::{Chunk, Error, Policy, Result};
use request::{Layout, Request};

const MIN_TOKEN: usize = 16;

pub struct Settings {
    pub host: String,
    /// 0 takes a free one.
    pub port: u16,
    /// What clients must give as their `api_key`. Only loopback may go without.
    pub token: Option<String>,
    pub max_connections: usize,
    pub max_message_bytes: usize,
    /// `NAME=KEY`: the key under which clients send what the policy knows by that name. The state may have several,
    /// with commas between them.
    pub keys: Vec<String>,
    /// For requests that have none.
    pub prompt: Option<String>,
    pub without_touch: bool,
}

pub struct Server {
    listener: TcpListener,
    settings: Settings,
}

/// From a connection's thread to the policy's.
enum Errand {
    Answer {
        connection: u64,
        request: Request,
        to: Sender<Result<Vec<u8>>>,
    },
    /// The connection has ended, or its plan was refused, so that its chunk is stale.
    Forget {
        connection: u64,
    },
}

impl Default for Settings {
    fn default() -> Settings {
        Settings {
            host: "127.0.0.1".into(),
            port: 8000,
            token: None,
            max_connections: 16,
            max_message_bytes: 32 << 20,
            keys: Vec::new(),
            prompt: None,
            without_touch: false,
        }
    }
}

impl Server {
    /// Clients may connect from now on, and wait until [`Server::run`].
    pub fn bind(settings: Settings) -> Result<Server> {
        let Settings { host, port, token, .. } = &settings;
        let unusable =
            |error| Error::Invalid(format!("cannot listen at {host}:{port}: {error}; choose another --host or --port"));
        let addresses: Vec<SocketAddr> = (host.as_str(), *port).to_socket_addrs().map_err(unusable)?.collect();
        require!(
            token.is_some() || addresses.iter().all(|address| address.ip().is_loopback()),
            "other machines can reach {host}, so it needs a token; set LOCKSTEP_TOKEN, and give clients that as api_key"
        );
        require!(
            token.iter().all(|token| token.len() >= MIN_TOKEN && token.chars().all(|c| c.is_ascii_graphic())),
            "a token needs at least {MIN_TOKEN} ASCII characters and no space; `openssl rand -hex 16` makes one"
        );
        Ok(Server { listener: TcpListener::bind(&addresses[..]).map_err(unusable)?, settings })
    }

    pub fn address(&self) -> SocketAddr {
        self.listener.local_addr().expect("it is bound")
    }

    /// Runs the policy on this thread, and returns only if it cannot start. `ready` is called before the first request.
    pub fn run(self, policy: &Policy, ready: impl FnOnce(SocketAddr)) -> Result<()> {
        let (layout, address) = (Layout::new(policy, &self.settings)?, self.address());
        let (greeting, without_touch) = (reply::metadata(policy, &layout), self.settings.without_touch);
        let (errands, queue) = channel();
        door::open(self.listener, door::House { settings: self.settings, layout, greeting, errands });
        ready(address);
        work(policy, without_touch, &queue);
        Ok(())
    }
}

fn work(policy: &Policy, without_touch: bool, queue: &Receiver<Errand>) {
    let (mut chunks, mut waiting) = (HashMap::<u64, Chunk>::new(), VecDeque::new());
    loop {
        waiting.extend(queue.try_iter());
        // A refinement has a quarter of a plan's time, so it goes first. A chunk is forgotten before that.
        let is_urgent = |errand: &Errand| !matches!(errand, Errand::Answer { request: Request::Plan(_), .. });
        let next = waiting.remove(waiting.iter().position(is_urgent).unwrap_or(0));
        let Some(errand) = next.or_else(|| queue.recv().ok()) else { return };
        match errand {
            Errand::Forget { connection } => drop(chunks.remove(&connection)),
            Errand::Answer { connection, request, to } => {
                let (began, mut chunk) = (Instant::now(), chunks.remove(&connection));
                let answer = answer(policy, without_touch, request, &mut chunk);
                to.send(answer.map(|actions| reply::actions(actions, began.elapsed()))).ok();
                chunks.extend(chunk.map(|chunk| (connection, chunk)));
            }
        }
    }
}

fn answer<'a>(
    policy: &Policy,
    without_touch: bool,
    request: Request,
    chunk: &'a mut Option<Chunk>,
) -> Result<&'a [f32]> {
    match request {
        Request::Plan(observation) => {
            *chunk = None;
            let plan = if without_touch { Policy::plan_without_touch } else { Policy::plan };
            Ok(chunk.insert(plan(policy, &observation)?).actions())
        }
        Request::Refine { offset, touch } => {
            let absent = || Error::Invalid("this connection has no chunk to refine; send an observation first".into());
            let chunk = chunk.as_mut().ok_or_else(absent)?;
            policy.refine(chunk, offset, &touch).map(|()| chunk.actions())
        }
    }
}
