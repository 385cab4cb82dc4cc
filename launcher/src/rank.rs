//! A rank's process: it takes its job from the supervisor, and never outlives it.

use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Result, bail};
use lockstep_trainer::{Error, Event, Supervisor};
use tracing_subscriber::prelude::*;

use crate::FAILED;
use crate::console::own_messages;
use crate::protocol::{self, Message, Order, STOP_SIGNALS};

struct Parent {
    socket: Mutex<UnixStream>,
    stop: Arc<AtomicBool>,
    meetings: Mutex<Receiver<Vec<String>>>,
    timeout: Duration,
}

pub fn run(rank: usize) -> Result<ExitCode> {
    let stop = Arc::new(AtomicBool::new(false));
    for signal in STOP_SIGNALS {
        signal_hook::flag::register(signal, stop.clone())?;
    }
    // The socket's end tells a running rank that the supervisor has died. This reaches a frozen one too.
    #[cfg(target_os = "linux")]
    rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?;
    let bare = tracing_subscriber::fmt::layer().without_time().with_level(false).with_target(false).with_ansi(false);
    tracing_subscriber::registry().with(bare).with(own_messages()).init();

    let socket = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    let mut orders = protocol::receive(socket.try_clone()?);
    let Some(Order::Train(job)) = orders.next() else { bail!("ranks are started by `lockstep train`") };
    let (met, meetings) = mpsc::channel();
    let timeout = Duration::from_secs(job.config.collective.timeout_seconds);
    let parent = Arc::new(Parent { socket: socket.into(), stop: stop.clone(), meetings: meetings.into(), timeout });
    std::thread::spawn(move || {
        for order in orders {
            match order {
                Order::Met(offers) => drop(met.send(offers)),
                Order::Stop => stop.store(true, Relaxed),
                Order::Train(_) => break,
            }
        }
        std::process::exit(FAILED.into());
    });

    let Err(error) = lockstep_trainer::train(&job, rank, parent.clone()) else { return Ok(ExitCode::SUCCESS) };
    parent.report(Event::Failed(error.into()));
    Ok(FAILED.into())
}

impl Parent {
    fn send(&self, message: Message) {
        // If the supervisor is gone, this process is about to end.
        protocol::send(&self.socket.lock().expect("sending does not panic"), &message).ok();
    }
}

impl Supervisor for Parent {
    fn report(&self, event: Event) {
        self.send(Message::Event(event));
    }

    fn wants_to_stop(&self) -> bool {
        self.stop.load(Relaxed)
    }

    fn meet(&self, mine: String) -> lockstep_trainer::Result<Vec<String>> {
        self.send(Message::Meet(mine));
        self.meetings.lock().expect("waiting does not panic").recv_timeout(self.timeout).map_err(|_| {
            let seconds = self.timeout.as_secs();
            Error::Failed(format!("not all ranks started within {seconds} s (`collective.timeout_seconds`)"))
        })
    }
}
