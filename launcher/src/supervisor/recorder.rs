//! Runs the run's writer on a thread of its own, so that a slow store delays neither a signal nor a fault.

use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use lockstep_run::attempt::State;
use lockstep_run::checkpoint::Checkpoint;
use lockstep_run::writer::{Started, Writer};
use lockstep_run::{Metrics, Result};

use super::nodes::Notice;
use super::prometheus::Gauges;
use crate::console::Console;

pub struct Recorder {
    entries: Sender<Entry>,
    gauges: Option<Gauges>,
    stored: Arc<Mutex<Stored>>,
    thread: JoinHandle<Result<()>>,
}

/// How far the store has got with the newest attempt.
#[derive(Clone, Copy, Default)]
pub struct Stored {
    /// The last step whose metrics it has.
    pub metrics: u64,
    /// The last step that it has committed, in each of its kinds.
    pub checkpoint: Option<u64>,
}

pub enum Entry {
    Started(Started),
    Stepped(u64, Metrics),
    /// One step's checkpoint, once for each of its kinds.
    Commit(Vec<Checkpoint>),
    Diverged(u64),
    Line(String),
    Hurry,
    Yields(bool),
    /// Answered with [`Notice::Reopened`].
    Restart(State, String),
    End(State, Option<String>),
}

impl Recorder {
    pub fn start(mut writer: Writer, gauges: Option<Gauges>, console: &Console, notify: Sender<Notice>) -> Recorder {
        let (entries, queue) = mpsc::channel();
        let lines = entries.clone();
        console.copy_to(move |line| drop(lines.send(Entry::Line(line.into()))));
        let stored = Arc::<Mutex<Stored>>::default();
        let shared = stored.clone();
        let thread = std::thread::spawn(move || match write_until_end(&mut writer, &queue, &shared, &notify) {
            Ok((state, cause)) => {
                // The last commit logs after the end has been queued.
                for entry in queue.try_iter() {
                    if let Entry::Line(line) = entry {
                        writer.log(&line)
                    }
                }
                writer.close(state, cause)
            }
            Err(error) => {
                notify.send(Notice::RecorderFailed).ok();
                Err(writer.cause_of(error))
            }
        });
        Recorder { entries, gauges, stored, thread }
    }

    /// What to call whenever a node is lost.
    pub fn on_loss(&self) -> Box<dyn Fn()> {
        let entries = self.entries.clone();
        Box::new(move || drop(entries.send(Entry::Hurry)))
    }

    pub fn stored(&self) -> Stored {
        *self.stored.lock().expect("nothing panics while it holds the lock")
    }

    pub fn record(&self, entry: Entry) {
        match (&self.gauges, &entry) {
            (Some(gauges), Entry::Stepped(_, metrics)) => gauges.stepped(metrics),
            (Some(gauges), Entry::Restart(..)) => gauges.count("restarts_total"),
            (Some(gauges), Entry::Started(started)) => gauges.set("nodes", started.nodes.len() as f64),
            (Some(gauges), Entry::Commit(saved)) if !saved[0].is_best() => {
                gauges.set("checkpoint_step", saved[0].step() as f64)
            }
            _ => {}
        }
        self.entries.send(entry).ok();
    }

    /// Returns once everything recorded is in the store.
    pub fn close(self, state: State, cause: Option<String>) -> Result<()> {
        self.record(Entry::End(state, cause));
        self.thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

fn write_until_end(
    writer: &mut Writer,
    queue: &Receiver<Entry>,
    stored: &Mutex<Stored>,
    notify: &Sender<Notice>,
) -> Result<(State, Option<String>)> {
    let stored = || stored.lock().expect("nothing panics while it holds the lock");
    loop {
        let pause = writer.tend()?;
        stored().metrics = writer.stored_step();
        match queue.recv_timeout(pause) {
            Ok(Entry::Started(started)) => writer.started(started)?,
            Ok(Entry::Stepped(step, metrics)) => writer.stepped(step, metrics),
            Ok(Entry::Commit(checkpoints)) => {
                checkpoints.iter().try_for_each(|checkpoint| writer.commit(checkpoint))?;
                stored().checkpoint = Some(checkpoints[0].step());
            }
            Ok(Entry::Diverged(from_step)) => writer.diverged(from_step),
            Ok(Entry::Line(line)) => writer.log(&line),
            Ok(Entry::Hurry) => writer.hurry(),
            Ok(Entry::Yields(yields)) => writer.set_yields(yields)?,
            Ok(Entry::Restart(state, cause)) => {
                let opening = writer.restart(state, cause)?;
                *stored() = Stored::default();
                notify.send(Notice::Reopened(opening)).ok();
            }
            Ok(Entry::End(state, cause)) => return Ok((state, cause)),
            Err(_) => {}
        }
    }
}
