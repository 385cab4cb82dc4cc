//! Stop signals, and the grace period that the first of them starts.

use std::sync::{Arc, Mutex, MutexGuard, mpsc};
use std::time::{Duration, Instant};

use anyhow::Result;
use signal_hook::consts::SIGINT;

use crate::exit::{FAILED, INTERRUPTED};
use crate::protocol::stop_signals;

/// For recording why the job gave up, in a store that may be the reason.
const EXIT_DELAY: Duration = Duration::from_secs(3);
/// `timeout` sends its signal to the process and again to its group.
const ECHO: Duration = Duration::from_millis(300);

pub enum Signal {
    Stop,
    GiveUp(String),
}

#[derive(Clone)]
struct Listener {
    grace: Duration,
    notify: Arc<dyn Fn(Signal) + Send + Sync>,
}

#[derive(Default)]
struct State {
    listener: Option<Listener>,
    has_listened: bool,
    is_caught: bool,
}

#[derive(Clone, Default)]
pub struct Signals(Arc<Mutex<State>>);

impl Signals {
    /// While nobody listens there is nothing to save, and a signal ends the process at once.
    pub fn catch(quiet: bool) -> Result<Signals> {
        let mut caught = signal_hook::iterator::Signals::new(stop_signals())?;
        let shared = Signals::default();
        let own = shared.clone();
        let (forward, signals) = mpsc::channel();
        std::thread::spawn(move || caught.forever().try_for_each(|signal| forward.send(signal)));
        std::thread::spawn(move || {
            signals.recv().ok();
            let mut state = own.state();
            state.is_caught = true;
            let Some(Listener { grace, notify }) = state.listener.clone() else {
                if !quiet {
                    let when = if state.has_listened { "while it had no leader" } else { "before the first step" };
                    tracing::info!("stopped {when}");
                }
                std::process::exit(INTERRUPTED.into());
            };
            drop(state);
            notify(Signal::Stop);
            let began = Instant::now();
            let reason = loop {
                match signals.recv_timeout(grace.saturating_sub(began.elapsed())) {
                    Ok(SIGINT) if began.elapsed() > ECHO => break "interrupted again".into(),
                    // Slurm sends SIGTERM twice.
                    Ok(_) => {}
                    Err(_) => {
                        break format!("saving took longer than {} s (`recovery.grace_seconds`)", grace.as_secs());
                    }
                }
            };
            let reason = format!("{reason}, so the last steps were not saved");
            notify(Signal::GiveUp(reason.clone()));
            std::thread::sleep(EXIT_DELAY);
            tracing::error!("{reason}");
            std::process::exit(FAILED.into());
        });
        Ok(shared)
    }

    pub fn listen(&self, grace_seconds: u64, notify: impl Fn(Signal) + Send + Sync + 'static) {
        let mut state = self.state();
        state.listener = Some(Listener { grace: Duration::from_secs(grace_seconds), notify: Arc::new(notify) });
        state.has_listened = true;
    }

    /// Stops listening, and says whether a signal has come.
    pub fn forget(&self) -> bool {
        let mut state = self.state();
        state.listener = None;
        state.is_caught
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().expect("nothing panics while it holds the lock")
    }
}
