//! What the supervisor does about each thing that happens while the ranks run.

use std::collections::BTreeMap;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use lockstep_trainer::{Event, Fault};
use signal_hook::consts::SIGINT;

use super::{Display, Notice, Ranks, Recorder};
use crate::protocol::{Message, Order};

/// How long a rank's complaint about a peer waits for that peer's own failure, which is the one worth telling.
const WAIT_FOR_CAUSE: Duration = Duration::from_secs(2);

/// Returns the step that was reached, or `None` if the job was stopped as it started. No rank is left afterwards.
pub fn watch(
    mut ranks: Ranks,
    notices: &Receiver<Notice>,
    recorder: &Recorder,
    display: &mut Display,
) -> Result<Option<u64>> {
    let (mut reached, mut stopping, mut offers, mut running) = (None, false, BTreeMap::new(), ranks.count());
    while running > 0 {
        let notice = notices.recv()?;
        if let Some(fault) = fault_in(&notice, &mut ranks)? {
            return Err(first_cause(fault, notices, &mut ranks)?.into());
        }
        match notice {
            Notice::From(rank, Message::Meet(offer)) => {
                offers.insert(rank, offer);
                if offers.len() == ranks.count() {
                    ranks.order(&Order::Met(std::mem::take(&mut offers).into_values().collect()));
                }
            }
            Notice::From(_, Message::Event(event)) => {
                if let Event::Started { step } | Event::Stepped { step, .. } = event {
                    reached = Some(step);
                }
                display.show(&event);
                recorder.record(event);
            }
            Notice::Gone(_) => running -= 1,
            Notice::Signal(_) if reached.is_none() => break,
            Notice::Signal(SIGINT) if stopping => bail!("interrupted again, so the last steps were not saved"),
            Notice::Signal(_) => {
                tracing::info!("saving and stopping after this step; Ctrl-C again stops without saving");
                stopping = true;
                ranks.order(&Order::Stop);
            }
            // Closing the recorder gives its error.
            Notice::RecorderFailed => break,
        }
    }
    Ok(reached)
}

fn fault_in(notice: &Notice, ranks: &mut Ranks) -> Result<Option<Fault>> {
    Ok(match notice {
        Notice::From(rank, Message::Event(Event::Failed(fault))) => {
            ranks.explained(*rank);
            let message = if fault.knock_on { format!("rank {rank}: {fault}") } else { fault.message.clone() };
            Some(Fault { message, ..*fault })
        }
        Notice::Gone(rank) => ranks.reap(*rank)?.map(|message| Fault { message, bad_input: false, knock_on: false }),
        _ => None,
    })
}

fn first_cause(first: Fault, notices: &Receiver<Notice>, ranks: &mut Ranks) -> Result<Fault> {
    let deadline = Instant::now() + WAIT_FOR_CAUSE;
    while first.knock_on
        && let Ok(notice) = notices.recv_timeout(deadline.saturating_duration_since(Instant::now()))
    {
        if let Some(cause) = fault_in(&notice, ranks)?.filter(|fault| !fault.knock_on) {
            return Ok(cause);
        }
    }
    Ok(first)
}
