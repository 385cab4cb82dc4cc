//! Carries out plans on values in host memory, over a transport's send and receive.

use std::ops::Range;

use crate::error::Result;
use crate::host::Memory;
use crate::plan::{self, Hop};
use crate::topology::Topology;

/// The values of all slices together that travel at a time, about 1 MB, so that they are added while they are in the cache.
const AT_A_TIME: usize = 240_000;
/// The fewest values of one slice that travel at a time. Fewer would cost more in system calls and waits.
const SMALLEST_PIECE: usize = 30_000;

/// Moves values between the host memories of a job's ranks.
pub trait Transport: Send {
    /// Sends each `(rank, values)` and receives each `(rank, place)`, all at once. Between two ranks, messages arrive
    /// in the order listed.
    fn exchange(&mut self, sends: &[(usize, &[f32])], receives: Vec<(usize, &mut [f32])>) -> Result<()>;
}

/// One rank's end of the collectives on CPUs. All ranks must make the same calls in the same order.
pub struct Communicator {
    topology: Topology,
    /// `None` in a job of one rank.
    transport: Option<Box<dyn Transport>>,
    inbox: Vec<f32>,
    at_a_time: usize,
}

impl Communicator {
    /// The communicator of a rank that reaches the others over `transport`.
    pub fn new(topology: Topology, transport: impl Transport + 'static) -> Self {
        let at_a_time = SMALLEST_PIECE.max(AT_A_TIME / topology.ranks());
        Self { topology, transport: Some(Box::new(transport)), inbox: Vec::new(), at_a_time }
    }

    /// The communicator of a job with one rank.
    pub fn alone() -> Self {
        Self { topology: Topology::new(0, &[1]), transport: None, inbox: Vec::new(), at_a_time: AT_A_TIME }
    }

    /// Sets how many values of each slice travel at a time. It must be the same on all ranks, and changes no result.
    pub fn with_chunk_size(self, at_a_time: usize) -> Self {
        Self { at_a_time, ..self }
    }

    /// This rank's view of the job.
    pub fn topology(&self) -> &Topology {
        &self.topology
    }

    /// Carries out [`plan::reduce_scatter`].
    pub fn reduce_scatter(&mut self, buffers: &mut [&mut [f32]], total: usize, slices: &[Range<usize>]) -> Result<()> {
        for pieces in self.pieces(slices) {
            plan::reduce_scatter(&self.topology, total, &pieces).iter().try_for_each(|hop| self.run(hop, buffers))?;
        }
        Ok(())
    }

    /// Carries out [`plan::all_gather`].
    pub fn all_gather(&mut self, values: &mut [f32], slices: &[Range<usize>]) -> Result<()> {
        for pieces in self.pieces(slices) {
            plan::all_gather(&self.topology, &pieces).iter().try_for_each(|hop| self.run(hop, &mut [values]))?;
        }
        Ok(())
    }

    /// Carries out this rank's part of a hop.
    pub fn run(&mut self, hop: &Hop, buffers: &mut [&mut [f32]]) -> Result<()> {
        self.inbox.resize(self.inbox.len().max(hop.inbox_length()), 0.0);
        let mut memory = Memory { buffers, inbox: &mut self.inbox };
        if hop.has_messages() {
            let (places, readable) = memory.split(&Vec::from_iter(hop.receives.iter().map(|(_, region)| region)));
            let sends: Vec<_> = hop.sends.iter().map(|(rank, region)| (*rank, readable.get(region))).collect();
            let receives = hop.receives.iter().map(|(rank, _)| *rank).zip(places).collect();
            self.transport.as_mut().expect("a lone rank has no messages").exchange(&sends, receives)?;
        }
        hop.sums.iter().for_each(|sum| memory.add(sum));
        Ok(())
    }

    /// The next piece of every slice, until the longest is used up.
    fn pieces<'a>(&self, slices: &'a [Range<usize>]) -> impl Iterator<Item = Vec<Range<usize>>> + use<'a> {
        let step = self.at_a_time;
        let longest = slices.iter().map(Range::len).max().unwrap_or(0);
        (0..longest).step_by(step).map(move |done| {
            let piece =
                |slice: &Range<usize>| slice.end.min(slice.start + done)..slice.end.min(slice.start + done + step);
            slices.iter().map(piece).collect()
        })
    }
}
