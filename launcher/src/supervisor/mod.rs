//! `lockstep train`: starts this machine's ranks, records what they report, and ends them together.

mod display;
mod ranks;
mod recorder;
mod watch;

use std::process::ExitCode;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, OnceLock};

use anyhow::Result;
use lockstep_trainer::{Request, State};
use signal_hook::iterator::Signals;

use crate::INTERRUPTED;
use crate::console::Console;
use crate::protocol::{Message, STOP_SIGNALS};
use display::Display;
use ranks::Ranks;
use recorder::Recorder;

#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    Done,
    Interrupted,
}

impl Ending {
    pub fn exit_code(self) -> ExitCode {
        if self == Ending::Done { ExitCode::SUCCESS } else { INTERRUPTED.into() }
    }
}

/// Everything that the supervisor waits for.
enum Notice {
    From(usize, Message),
    Gone(usize),
    Signal(i32),
    RecorderFailed,
}

pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, Into::into)
}

pub fn train(request: &Request, console: &Console) -> Result<Ending> {
    let (notify, notices) = mpsc::channel();
    let signal_listener = forward_signals()?;
    let (job, writer) = request.begin()?;
    signal_listener.get_or_init(|| notify.clone());

    let recorder = Recorder::start(writer, console, notify.clone());
    let mut display = Display::new(console, &job);
    let watched = Ranks::start(&job, &notify).and_then(|ranks| watch::watch(ranks, &notices, &recorder, &mut display));
    drop(display);

    let (state, cause) = match &watched {
        Ok(Some(step)) if *step >= job.config.steps => (State::Finished, None),
        Ok(_) => (State::Stopped, None),
        Err(error) => (State::Failed, Some(format!("{error:#}"))),
    };
    let closed = recorder.close(state, cause);
    let (reached, ()) = (watched?, closed?);
    match reached {
        Some(step) if state == State::Finished => tracing::info!("finished at step {step}"),
        Some(step) if step >= job.last_step => tracing::info!("stopped at step {step}; drop --stop-at to go on"),
        Some(step) => tracing::info!("stopped at step {step}; the same command goes on"),
        None => tracing::info!("stopped before the first step"),
    }
    Ok(if reached >= Some(job.last_step) { Ending::Done } else { Ending::Interrupted })
}

/// Until a listener is set there is nothing to save, and a signal ends the process at once.
fn forward_signals() -> Result<Arc<OnceLock<Sender<Notice>>>> {
    let (mut signals, listener) = (Signals::new(STOP_SIGNALS)?, Arc::new(OnceLock::<Sender<Notice>>::new()));
    let shared = listener.clone();
    std::thread::spawn(move || {
        for signal in signals.forever() {
            let Some(listener) = shared.get() else {
                tracing::info!("stopped before the first step");
                std::process::exit(INTERRUPTED.into());
            };
            listener.send(Notice::Signal(signal)).ok();
        }
    });
    Ok(listener)
}
