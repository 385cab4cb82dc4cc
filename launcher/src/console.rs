//! Results go to standard output. The log and progress bars share standard error.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, RwLock};

use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};
use lockstep_dataset::Progress;
use serde::Serialize;
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::{fmt, prelude::*};

const SECONDS_BETWEEN_LINES: u64 = 10;
/// The target of messages that go only into the run's log, as do those at the level `DEBUG`.
pub const UNSHOWN: &str = "unshown";

type Listener = Box<dyn Fn(&str) + Send + Sync>;

#[derive(Clone, Default)]
pub struct Console {
    bars: MultiProgress,
    listener: Arc<RwLock<Option<Listener>>>,
}

/// Hands each message of the log, which comes in one write, to a function.
#[derive(Clone)]
struct Sink<F>(F);

/// Keeps only our own messages: libraries log request URLs, which can hold tokens.
pub fn own_messages() -> Targets {
    Targets::new().with_target("lockstep", Level::INFO)
}

impl Console {
    /// Becomes the process's log.
    pub fn install() -> Console {
        let console = Console::default();
        let Console { bars, listener } = console.clone();
        // A closed terminal must not end training.
        let show = Sink(move |message: &str| drop(bars.suspend(|| io::stderr().write_all(message.as_bytes()))));
        let copy = Sink(move |message: &str| {
            listener.read().iter().flat_map(|set| &**set).for_each(|copy| copy(message.trim_end()))
        });
        let lines = fmt::layer().with_target(false).with_ansi(false).with_writer(move || show.clone());
        let lines = if io::stderr().is_terminal() { lines.without_time().boxed() } else { lines.boxed() };
        let copies = fmt::layer().with_target(false).with_ansi(false).with_writer(move || copy.clone());
        let copied = Targets::new().with_target("lockstep", Level::DEBUG).with_target(UNSHOWN, Level::INFO);
        tracing_subscriber::registry().with(lines.with_filter(own_messages())).with(copies.with_filter(copied)).init();
        console
    }

    /// From now on `listener` also gets each line of the log, in place of any before it.
    pub fn copy_to(&self, listener: impl Fn(&str) + Send + Sync + 'static) {
        *self.listener.write().expect("nothing panics while it holds the lock") = Some(Box::new(listener));
    }

    /// A progress bar, which is hidden unless standard error is a terminal.
    pub fn bar(&self, template: &str) -> ProgressBar {
        let style = ProgressStyle::with_template(template).expect("the template is valid").progress_chars("=> ");
        self.bars.add(ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear))
    }

    pub fn over_episodes<T>(&self, verb: &'static str, work: impl FnOnce(Progress) -> T) -> T {
        self.over("episodes", verb, work)
    }

    /// Runs `work`, which counts `units`, under a progress bar. Where none can be shown, it logs a line now and then.
    pub fn over<T>(&self, units: &'static str, verb: &'static str, work: impl FnOnce(Progress) -> T) -> T {
        let bar = self.bar("{msg} [{bar:30}] {pos}/{len} {prefix}, {eta} left").with_message(verb).with_prefix(units);
        let lines = AtomicU64::new(0);
        work(&|done, all| {
            bar.set_length(all);
            bar.set_position(done);
            let due = bar.elapsed().as_secs() / SECONDS_BETWEEN_LINES;
            if bar.is_hidden() && lines.fetch_max(due, Relaxed) < due {
                tracing::info!("{verb}: {done} of {all} {units}");
            }
        })
    }
}

impl<F: Fn(&str)> Write for Sink<F> {
    fn write(&mut self, message: &[u8]) -> io::Result<usize> {
        self.0(&String::from_utf8_lossy(message));
        Ok(message.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub fn print(result: impl Display) -> anyhow::Result<()> {
    Ok(writeln!(io::stdout(), "{result}")?)
}

pub fn print_as(json: bool, result: &(impl Display + Serialize)) -> anyhow::Result<()> {
    if json { print(serde_json::to_string(result)?) } else { print(result) }
}
