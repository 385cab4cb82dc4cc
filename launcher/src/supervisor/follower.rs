//! A supervisor that does not lead: it runs the ranks that the leader asks for, and holds snapshots.

use std::net::{Shutdown, TcpStream};
use std::sync::mpsc;

use anyhow::{Result, anyhow};

use super::NodeInfo;
use super::signals::{Signal, Signals};
use super::workers::WorkerGroup;
use crate::drill::PartitionableStream;
use crate::protocol::{Directive, Inbox, Loss, Outbox, Report};

enum Notice {
    Directive(Directive),
    Lost(Loss),
    Report(Report),
    Signal(Signal),
}

/// Why a connection to the leader is over.
pub enum Disconnect {
    Lost { loss: Loss, is_stopping: bool },
    Taken,
    End(u8, Option<String>),
}

/// Serves supervisor number `leader` at the other end of `stream`. No rank is left afterwards.
pub fn follow(stream: TcpStream, leader: usize, info: &NodeInfo, signals: &Signals) -> Result<Disconnect> {
    stream.set_read_timeout(Some(info.silence()))?;
    let outbox = Outbox::new(PartitionableStream::new(stream.try_clone()?, leader));
    let inbox = Inbox::new(PartitionableStream::new(stream.try_clone()?, leader));
    outbox.send(&info.hello());

    let (notify, notices) = mpsc::channel();
    let (on_signal, on_report) = (notify.clone(), notify.clone());
    signals.listen(info.recovery.grace_seconds, move |signal| drop(on_signal.send(Notice::Signal(signal))));
    let mut workers = WorkerGroup::new(info.clone(), move |report| drop(on_report.send(Notice::Report(report))));
    std::thread::spawn(move || {
        let loss = inbox.drain(|directive| drop(notify.send(Notice::Directive(directive))));
        notify.send(Notice::Lost(loss)).ok();
    });
    let mut is_stopping = false;
    let disconnect = loop {
        match notices.recv()? {
            Notice::Directive(Directive::Taken) => break Ok(Disconnect::Taken),
            Notice::Directive(Directive::End(code, cause)) => break Ok(Disconnect::End(code, cause)),
            Notice::Directive(Directive::Stopping) => is_stopping = true,
            Notice::Directive(directive) => {
                if let Directive::Start(_, assignment) = &directive {
                    let (first, last) = (assignment.first_rank, assignment.first_rank + info.ranks - 1);
                    info.say(&format!(
                        "running ranks {first} to {last}; the leader, number {leader}, has the job's log"
                    ));
                }
                workers.execute(&directive);
            }
            Notice::Lost(loss) => break Ok(Disconnect::Lost { loss, is_stopping }),
            Notice::Report(report) => outbox.send(&report),
            Notice::Signal(Signal::Stop) => {
                is_stopping = true;
                outbox.send(&Report::Signalled);
            }
            Notice::Signal(Signal::GiveUp(reason)) => break Err(anyhow!(reason)),
        }
    };
    drop(workers);
    stream.shutdown(Shutdown::Both).ok();
    disconnect
}
