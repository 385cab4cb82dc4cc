//! Reduce-scatter and all-gather over send and receive.
//!
//! Both take two hops, one inside the node and one between nodes, so a value crosses the network once for each node
//! rather than once for each rank. On one node the second hop is empty.

use std::ops::Range;

use crate::tree::subtrees;
use crate::{Result, Topology, TreeSum, share};

/// A vector of f32 wherever it lives. Cloning and slicing should be cheap.
pub trait Buffer: Clone {
    fn slice(&self, range: Range<usize>) -> Self;
    /// Element by element, rounded as IEEE 754 says.
    fn add(self, other: Self) -> Self;
    fn concat(parts: Vec<Self>) -> Self;

    /// The same, for `length` values in all. It may copy each part while that is in the cache, before the next is made.
    fn concat_as_made(parts: impl Iterator<Item = Result<Self>>, _length: usize) -> Result<Self> {
        parts.collect::<Result<_>>().map(Self::concat)
    }
}

/// What a rank expects.
pub enum Piece<B> {
    /// From itself.
    Kept(B),
    Due {
        rank: usize,
        length: usize,
    },
}

pub trait Transport<B>: Send {
    /// Sends each `(rank, buffer)` and receives each `(rank, length)`, all at once, and returns what was received.
    /// Between two ranks, messages arrive in the order listed. None is empty or addressed to this rank.
    fn exchange(&mut self, sends: Vec<(usize, B)>, receives: &[(usize, usize)]) -> Result<Vec<B>>;

    /// The same, for `pieces` that are then joined. A transport may receive them into their places instead.
    fn exchange_joined(&mut self, sends: Vec<(usize, B)>, pieces: Vec<Piece<B>>) -> Result<B>
    where
        B: Buffer,
    {
        let received = self.exchange(sends, &due(&pieces))?;
        Ok(B::concat(in_order(pieces, received)))
    }

    /// How many values of each slice a reduce-scatter exchanges and adds before it goes on. It must be the same on all
    /// ranks, and does not change the sums.
    fn values_at_a_time(&self) -> usize {
        usize::MAX
    }

    /// Whether [`Transport::reduce_in_any_order`] is available.
    fn reduces(&self) -> bool {
        false
    }

    /// The library's own sum over all ranks of this rank's range among `slices`; `None` if that range is empty.
    fn reduce_in_any_order(&mut self, _buffer: B, _slices: &[Range<usize>]) -> Result<Option<B>> {
        unreachable!("this transport has no reduction of its own")
    }
}

pub struct Communicator<B> {
    topology: Topology,
    transport: Box<dyn Transport<B>>,
    fixed_order: bool,
}

impl<B: Buffer> Communicator<B> {
    /// Without `fixed_order`, a transport that has its own reduction uses it.
    pub fn new(topology: Topology, transport: Box<dyn Transport<B>>, fixed_order: bool) -> Self {
        Self { fixed_order: fixed_order || !transport.reduces(), topology, transport }
    }

    /// A job of one rank.
    pub fn alone() -> Self {
        struct Nobody;
        impl<B> Transport<B> for Nobody {
            fn exchange(&mut self, _: Vec<(usize, B)>, _: &[(usize, usize)]) -> Result<Vec<B>> {
                unreachable!("a lone rank has nobody to talk to")
            }
        }
        Self::new(Topology::new(0, &[1]), Box::new(Nobody), true)
    }

    pub fn topology(&self) -> &Topology {
        &self.topology
    }

    /// Sums `terms` vectors, of which each rank has pushed its [`share`] into `mine`. Rank `r` gets `slices[r]` of the
    /// result, or `None` if that is empty.
    pub fn reduce_scatter(&mut self, mine: TreeSum<B>, terms: usize, slices: &[Range<usize>]) -> Result<Option<B>> {
        let mine = mine.into_sums();
        if !self.fixed_order {
            let sum = mine.into_iter().reduce(B::add).expect("every rank has a term");
            return self.transport.reduce_in_any_order(sum, slices);
        }
        let (step, length) = (self.transport.values_at_a_time(), slices[self.topology.rank()].len());
        let longest = slices.iter().map(Range::len).max().unwrap_or(0);
        if longest <= step {
            return self.reduce_along_tree(mine, terms, slices);
        }
        let mut sums = (0..longest).step_by(step).filter_map(|done| {
            let next =
                |slice: &Range<usize>| slice.end.min(slice.start + done)..slice.end.min(slice.start + done + step);
            self.reduce_along_tree(mine.clone(), terms, &slices.iter().map(next).collect::<Vec<_>>()).transpose()
        });
        // A rank without a slice has no sums, but takes part to the end.
        if length == 0 { sums.next().transpose() } else { B::concat_as_made(sums, length).map(Some) }
    }

    /// `mine` has the sums of this rank's subtrees.
    fn reduce_along_tree(&mut self, mine: Vec<B>, terms: usize, slices: &[Range<usize>]) -> Result<Option<B>> {
        let topology = self.topology.clone();
        let (me, ranks) = (topology.rank(), topology.ranks());
        let node = topology.node_of(me);
        let held_by = |group: Range<usize>| {
            subtrees(share(terms, ranks, group.start).start..share(terms, ranks, group.end - 1).end, terms)
        };
        let owners = || (0..ranks).filter(|&owner| !slices[owner].is_empty());
        let relayed: Vec<usize> = owners().filter(|&owner| topology.relay(node, owner) == me).collect();

        // Inside the node: each relay gets its owners' slices from all local ranks, and sums what it can.
        let sends = owners().flat_map(|owner| {
            let relay = topology.relay(node, owner);
            mine.iter().map(move |sum| (relay, sum.slice(slices[owner].clone())))
        });
        let sends = sends.collect();
        drop(mine);
        let local: Vec<_> = node.clone().flat_map(|rank| from(rank, held_by(rank..rank + 1))).collect();
        let due = relayed.iter().flat_map(|&owner| local.iter().map(move |(rank, _)| (*rank, slices[owner].len())));
        let mut received = self.exchange(sends, due.collect())?.into_iter();
        let mut sends = Vec::new();
        for &owner in &relayed {
            sends.extend(from(owner, sum_along_tree(&local, &mut received, terms)));
        }

        // Between nodes: each owner finishes the tree.
        let mut remote = Vec::new();
        if !slices[me].is_empty() {
            remote
                .extend(topology.nodes().iter().flat_map(|node| from(topology.relay(node, me), held_by(node.clone()))));
        }
        let due = remote.iter().map(|(rank, _)| (*rank, slices[me].len())).collect();
        let mut received = self.exchange(sends, due)?.into_iter();
        Ok(sum_along_tree(&remote, &mut received, terms).pop())
    }

    /// Every rank's `mine`, joined in rank order. Rank `r` gives `lengths[r]` values, or `None` for none.
    pub fn all_gather(&mut self, mine: Option<B>, lengths: &[usize]) -> Result<B> {
        let topology = self.topology.clone();
        let me = topology.rank();
        let node = topology.node_of(me);
        let owners = || (0..topology.ranks()).filter(|&owner| lengths[owner] > 0);

        let relays = topology.nodes().iter().map(|node| topology.relay(node, me));
        let sends = relays.filter_map(|relay| Some((relay, mine.clone()?))).collect();
        let due = owners().filter(|&owner| topology.relay(node, owner) == me).map(|owner| (owner, lengths[owner]));
        let relayed = self.exchange(sends, due.collect())?;

        let sends = node.clone().flat_map(|rank| from(rank, relayed.clone())).collect();
        let due = owners().map(|owner| (topology.relay(node, owner), lengths[owner])).collect();
        self.exchange_joined(sends, due)
    }

    /// As [`Communicator::all_gather`], for rank `to` alone.
    pub fn gather(&mut self, mine: Option<B>, lengths: &[usize], to: usize) -> Result<Option<B>> {
        let is_mine = to == self.topology.rank();
        let due = lengths.iter().copied().enumerate().filter(|&(_, length)| is_mine && length > 0).collect();
        let sends = mine.map(|mine| (to, mine)).into_iter().collect();
        if is_mine { self.exchange_joined(sends, due).map(Some) } else { self.exchange(sends, due).map(|_| None) }
    }

    /// [`Transport::exchange`], where a rank may also write to itself.
    fn exchange(&mut self, sends: Vec<(usize, B)>, receives: Vec<(usize, usize)>) -> Result<Vec<B>> {
        let (sends, pieces) = self.route(sends, receives);
        let remote = due(&pieces);
        let idle = sends.is_empty() && remote.is_empty();
        Ok(in_order(pieces, if idle { Vec::new() } else { self.transport.exchange(sends, &remote)? }))
    }

    fn exchange_joined(&mut self, sends: Vec<(usize, B)>, receives: Vec<(usize, usize)>) -> Result<B> {
        if receives.len() == 1 {
            return Ok(self.exchange(sends, receives)?.remove(0));
        }
        let (sends, pieces) = self.route(sends, receives);
        self.transport.exchange_joined(sends, pieces)
    }

    /// The sends to other ranks, and where each of `receives` comes from.
    fn route(&self, sends: Vec<(usize, B)>, receives: Vec<(usize, usize)>) -> (Vec<(usize, B)>, Vec<Piece<B>>) {
        let me = self.topology.rank();
        let (kept, sends): (Vec<_>, Vec<_>) = sends.into_iter().partition(|(rank, _)| *rank == me);
        let mut kept = kept.into_iter().map(|(_, buffer)| Piece::Kept(buffer));
        let piece = |(rank, length)| if rank == me { kept.next() } else { Some(Piece::Due { rank, length }) };
        (sends, receives.into_iter().map(piece).map(|piece| piece.expect("one buffer for each receive")).collect())
    }
}

fn due<B>(pieces: &[Piece<B>]) -> Vec<(usize, usize)> {
    let remote = |piece: &Piece<B>| if let Piece::Due { rank, length } = *piece { Some((rank, length)) } else { None };
    pieces.iter().filter_map(remote).collect()
}

fn in_order<B>(pieces: Vec<Piece<B>>, received: Vec<B>) -> Vec<B> {
    let mut received = received.into_iter();
    pieces
        .into_iter()
        .filter_map(|piece| if let Piece::Kept(kept) = piece { Some(kept) } else { received.next() })
        .collect()
}

/// Each item, labelled with `rank`.
fn from<T>(rank: usize, items: Vec<T>) -> impl Iterator<Item = (usize, T)> {
    items.into_iter().map(move |item| (rank, item))
}

/// Takes one of `sums` for each of the consecutive subtrees `spans`, and adds them as far as the tree allows.
fn sum_along_tree<B: Buffer>(spans: &[(usize, Range<usize>)], sums: impl Iterator<Item = B>, terms: usize) -> Vec<B> {
    let mut tree = TreeSum::new(terms);
    for ((_, span), sum) in spans.iter().zip(sums) {
        tree.push(span.clone(), sum);
    }
    tree.into_sums()
}
