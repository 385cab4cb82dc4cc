//! A rank's process: it takes its job from the supervisor, and never outlives it.

use std::io::Write;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::Receiver;
use std::sync::{Arc, Mutex, MutexGuard, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use lockstep_run::Error;
use lockstep_trainer::job::{Activity, Event, Supervisor};
use tracing_subscriber::prelude::*;

use crate::console::own_messages;
use crate::exit::{DONE, FAILED};
use crate::protocol::{self, HEARTBEAT, Heartbeat, Inbox, Message, Order, stop_signals};
use crate::{families, memlock};

struct Parent {
    socket: Mutex<UnixStream>,
    stop: Arc<AtomicBool>,
    /// The ends of barriers, with each rank's value.
    releases: Mutex<Receiver<Vec<String>>>,
    timeout: Duration,
    /// From when it asks for a snapshot. Only rank 0 does.
    snapshot_at: Mutex<Option<Instant>>,
    /// With the time at which its activity began.
    heartbeat: Mutex<(Heartbeat, Instant)>,
}

pub fn run() -> Result<u8> {
    let stop = Arc::new(AtomicBool::new(false));
    for signal in stop_signals() {
        signal_hook::flag::register(signal, stop.clone())?;
    }
    // The socket's end tells a running rank that the supervisor has died. This reaches a frozen one too.
    die_with_parent()?;
    let bare = tracing_subscriber::fmt::layer().without_time().with_level(false).with_target(false).with_ansi(false);
    tracing_subscriber::registry().with(bare).with(own_messages()).init();

    let socket = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    let mut orders = Inbox::new(socket.try_clone()?);
    let Ok(Order::Train(job, rank_info)) = orders.next() else { bail!("ranks are started by `lockstep train`") };
    memlock::raise();
    if job.nodes.len() > 1 && rank_info.gpu().is_some() {
        memlock::warn_if_low();
    }
    let (release, releases) = mpsc::channel();
    let parent = Arc::new(Parent {
        socket: socket.into(),
        stop: stop.clone(),
        releases: releases.into(),
        timeout: Duration::from_secs(job.config.collective.timeout_seconds),
        snapshot_at: Mutex::default(),
        heartbeat: Mutex::new((Heartbeat::default(), Instant::now())),
    });
    let (ordered, rank) = (parent.clone(), rank_info.rank);
    std::thread::spawn(move || {
        orders.drain(|order| match order {
            Order::Release(offers) => drop(release.send(offers)),
            Order::Stop => stop.store(true, Relaxed),
            Order::Snapshot(after) if rank == 0 => *locked(&ordered.snapshot_at) = Some(Instant::now() + after),
            Order::Snapshot(_) | Order::Train(..) => {}
        });
        std::process::exit(FAILED.into());
    });
    let beating = parent.clone();
    std::thread::spawn(move || {
        loop {
            let (heartbeat, _) = *locked(&beating.heartbeat);
            beating.send(Message::Heartbeat(heartbeat));
            std::thread::sleep(HEARTBEAT);
        }
    });

    let code = if lockstep_trainer::train::train(families::all(), &job, &rank_info, parent) { DONE } else { FAILED };
    // Exit handlers would tear CUDA down under the thread that is still inside NCCL.
    #[cfg(feature = "cuda")]
    if lockstep_collective::nccl::is_stuck_aborting() {
        signal_hook::low_level::exit(code.into());
    }
    Ok(code)
}

pub fn die_with_parent() -> Result<()> {
    #[cfg(target_os = "linux")]
    rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?;
    Ok(())
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("nothing panics while it holds the lock")
}

impl Parent {
    fn send(&self, message: Message) {
        // If the supervisor is gone, this process is about to end.
        locked(&self.socket).write_all(protocol::line(&message).as_bytes()).ok();
    }
}

impl Supervisor for Parent {
    fn report(&self, event: Event) {
        if matches!(event, Event::Snapshotting) {
            *locked(&self.snapshot_at) = None;
        }
        self.send(Message::Event(event));
    }

    fn begin(&self, activity: Activity) {
        let (heartbeat, since) = &mut *locked(&self.heartbeat);
        let is_work = heartbeat.activity == Activity::Computing
            || (heartbeat.activity == Activity::Reading && heartbeat.passes > 0);
        heartbeat.work_seconds += if is_work { since.elapsed().as_secs_f64() } else { 0.0 };
        heartbeat.passes += u64::from(heartbeat.activity == Activity::Computing);
        (heartbeat.activity, heartbeat.moves, *since) = (activity, heartbeat.moves + 1, Instant::now());
    }

    fn progressed(&self) {
        locked(&self.heartbeat).0.moves += 1;
    }

    fn reached(&self, step: u64) {
        self.send(Message::Reached(step));
    }

    fn wants_to_stop(&self) -> bool {
        self.stop.load(Relaxed)
    }

    fn wants_snapshot(&self) -> bool {
        locked(&self.snapshot_at).is_some_and(|time| time <= Instant::now())
    }

    fn barrier(&self, mine: String) -> lockstep_run::Result<Vec<String>> {
        self.send(Message::Barrier(mine));
        locked(&self.releases).recv_timeout(self.timeout).map_err(|_| {
            let seconds = self.timeout.as_secs();
            Error::Failed(format!("not all ranks arrived within {seconds} s (`collective.timeout_seconds`)"))
        })
    }
}
