//! Runs the run's writer on a thread of its own, so that a slow store delays neither a signal nor a fault.

use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::JoinHandle;

use lockstep_trainer::{Event, Result, State, Writer};

use super::Notice;
use crate::console::Console;

pub struct Recorder {
    entries: Sender<Entry>,
    thread: JoinHandle<Result<()>>,
}

enum Entry {
    Event(Event),
    Line(String),
    End(State, Option<String>),
}

impl Recorder {
    pub fn start(mut writer: Writer, console: &Console, notify: Sender<Notice>) -> Recorder {
        let (entries, queue) = mpsc::channel();
        let lines = entries.clone();
        console.copy_to(move |line| drop(lines.send(Entry::Line(line.into()))));
        let thread = std::thread::spawn(move || match write_until_end(&mut writer, &queue) {
            Ok((state, cause)) => {
                // The last commit logs after the end has been queued.
                queue.try_iter().for_each(|entry| {
                    if let Entry::Line(line) = entry {
                        writer.log(&line)
                    }
                });
                writer.close(state, cause)
            }
            Err(error) => {
                notify.send(Notice::RecorderFailed).ok();
                Err(error)
            }
        });
        Recorder { entries, thread }
    }

    pub fn record(&self, event: Event) {
        self.entries.send(Entry::Event(event)).ok();
    }

    /// Returns once everything recorded is in the store.
    pub fn close(self, state: State, cause: Option<String>) -> Result<()> {
        self.entries.send(Entry::End(state, cause)).ok();
        self.thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

fn write_until_end(writer: &mut Writer, queue: &Receiver<Entry>) -> Result<(State, Option<String>)> {
    loop {
        match queue.recv_timeout(writer.tend()?) {
            Ok(Entry::Event(event)) => writer.record(event)?,
            Ok(Entry::Line(line)) => writer.log(&line),
            Ok(Entry::End(state, cause)) => return Ok((state, cause)),
            Err(_) => {}
        }
    }
}
