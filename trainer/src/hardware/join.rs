//! Which transport joins a job's ranks.

use std::time::Duration;

#[cfg(feature = "mpi")]
use lockstep_collective::mpi::{self, Mpi};
use lockstep_collective::{Communicator, Topology};

use super::cpu;
#[cfg(feature = "cuda")]
use super::cuda;
use crate::{Job, Link, Result, Seat, Supervisor};

/// All ranks call it together, after their last use of the link.
pub type Leave = Box<dyn FnOnce()>;

pub fn join(job: &Job, seat: &Seat, supervisor: &dyn Supervisor) -> Result<(Link, Leave)> {
    if job.ranks() == 1 {
        return Ok((Link::alone(), Box::new(|| ())));
    }
    let topology = Topology::new(seat.rank, &job.nodes);
    let timeout = Duration::from_secs(job.config.collective.timeout_seconds);
    let link = |transport| Link::over(Communicator::new(topology.clone(), transport, job.config.deterministic));

    #[cfg(feature = "mpi")]
    if job.over_mpi {
        let session = Mpi::start(&topology)?;
        let transport = match seat.gpu() {
            #[cfg(feature = "cuda")]
            Some(gpu) => cuda::connect(&topology, gpu, timeout, |id| Ok(session.broadcast(id)))?,
            _ => cpu::transport(|sends, due| {
                mpi::exchange(sends, due);
                Ok(())
            }),
        };
        return Ok((link(transport), Box::new(|| session.finish())));
    }
    let transport = match seat.gpu() {
        #[cfg(feature = "cuda")]
        Some(gpu) => cuda::connect(&topology, gpu, timeout, |id| Ok(supervisor.meet(id)?.swap_remove(0)))?,
        _ => cpu::over_tcp(seat, &job.secret, timeout, supervisor)?,
    };
    Ok((link(transport), Box::new(|| ())))
}
