use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use lockstep_collective::{Buffer, Communicator, Result, TcpMesh, Topology, Transport, TreeSum, share};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::{PATIENCE, meshes, on_each_rank};

#[derive(Clone, Debug, PartialEq)]
struct Values(Vec<f32>);

impl Buffer for Values {
    fn slice(&self, range: Range<usize>) -> Self {
        Values(self.0[range].to_vec())
    }

    fn add(self, other: Self) -> Self {
        Values(self.0.iter().zip(other.0).map(|(a, b)| a + b).collect())
    }

    fn concat(parts: Vec<Self>) -> Self {
        Values(parts.into_iter().flat_map(|part| part.0).collect())
    }
}

/// Counts the values that leave this rank's node.
struct Metered {
    mesh: TcpMesh,
    node: Range<usize>,
    crossed: Arc<AtomicUsize>,
    at_a_time: usize,
}

impl Transport<Values> for Metered {
    fn exchange(&mut self, sends: Vec<(usize, Values)>, receives: &[(usize, usize)]) -> Result<Vec<Values>> {
        let sends: Vec<_> = sends.iter().map(|(rank, values)| (*rank, &values.0[..])).collect();
        let leaving = sends.iter().filter(|(rank, _)| !self.node.contains(rank)).map(|(_, values)| values.len());
        self.crossed.fetch_add(leaving.sum(), Ordering::Relaxed);
        let mut received: Vec<_> = receives.iter().map(|&(_, length)| Values(vec![0.0; length])).collect();
        let places = receives.iter().zip(&mut received).map(|(&(rank, _), values)| (rank, &mut values.0[..]));
        self.mesh.exchange(&sends, places.collect())?;
        Ok(received)
    }

    fn values_at_a_time(&self) -> usize {
        self.at_a_time
    }
}

/// Magnitudes vary enough for nearly any other order of additions to round differently.
fn term(index: usize, length: usize) -> Values {
    Values((0..length).map(|i| ((index * 131 + i * 17) as f32).sin() * 10f32.powi(((index + i) % 5) as i32)).collect())
}

/// The tree by its definition, from the top.
fn expected(span: Range<usize>, length: usize) -> Values {
    if span.len() == 1 {
        return term(span.start, length);
    }
    let middle = span.start + span.len().next_power_of_two() / 2;
    expected(span.start..middle, length).add(expected(middle..span.end, length))
}

/// Each rank's result, and how many values crossed between nodes.
fn all_reduce(nodes: &[usize], terms: usize, length: usize, at_a_time: usize) -> (Vec<Values>, usize) {
    let (ranks, crossed) = (nodes.iter().sum(), Arc::new(AtomicUsize::new(0)));
    let slices: Vec<_> = (0..ranks).map(|rank| share(length, ranks, rank)).collect();
    let lengths: Vec<_> = slices.iter().map(Range::len).collect();
    let results = on_each_rank(meshes(ranks, PATIENCE), |rank, mesh| {
        let topology = Topology::new(rank, nodes);
        let first = rank - topology.local_rank();
        let size =
            (first..ranks).take_while(|&other| Topology::new(other, nodes).local_rank() == other - first).count();
        let transport = Metered { mesh, node: first..first + size, crossed: crossed.clone(), at_a_time };
        let mut communicator = Communicator::new(topology, Box::new(transport), true);
        let mut mine = TreeSum::new(terms);
        for index in share(terms, ranks, rank) {
            mine.push(index..index + 1, term(index, length));
        }
        let slice = communicator.reduce_scatter(mine, terms, &slices).unwrap();
        communicator.all_gather(slice, &lengths).unwrap()
    });
    (results, crossed.load(Ordering::Relaxed))
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 60, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_layout_of_ranks_gives_the_same_bits(
        nodes in prop::collection::vec(1..4usize, 1..4),
        spare_terms in 0..30usize,
        length in 1..40usize,
        at_a_time in 1..5usize,
    ) {
        let terms = nodes.iter().sum::<usize>() + spare_terms;
        for result in [usize::MAX, at_a_time].into_iter().flat_map(|at_a_time| all_reduce(&nodes, terms, length, at_a_time).0) {
            prop_assert_eq!(result, expected(0..terms, length));
        }
    }
}

#[test]
fn ranks_whose_slices_are_used_up_or_empty_still_take_part() {
    for length in [3, 7] {
        assert_eq!(all_reduce(&[2, 3], 6, length, 1).0, vec![expected(0..6, length); 5]);
    }
}

#[test]
fn the_order_of_additions_shows_in_these_terms() {
    let left_to_right = (0..32).map(|index| term(index, 64)).reduce(Values::add).unwrap();
    assert_ne!(left_to_right, expected(0..32, 64));
}

#[test]
fn nodes_exchange_no_more_than_a_ring_of_nodes_would() {
    for at_a_time in [usize::MAX, 7] {
        let (results, crossed) = all_reduce(&[4; 4], 32, 320, at_a_time);
        assert_eq!(results[15], expected(0..32, 320));
        assert_eq!(crossed, 2 * (4 - 1) * 320);
    }
}

#[test]
fn a_gather_reaches_one_rank_alone() {
    let lengths = [2, 0, 3];
    let results = on_each_rank(meshes(3, PATIENCE), |rank, mesh| {
        let transport = Metered { mesh, node: 0..3, crossed: Arc::default(), at_a_time: usize::MAX };
        let mut communicator = Communicator::new(Topology::new(rank, &[3]), Box::new(transport), true);
        communicator.gather((rank != 1).then(|| term(rank, lengths[rank])), &lengths, 1).unwrap()
    });
    assert_eq!(results, [None, Some(Values::concat(vec![term(0, 2), term(2, 3)])), None]);
}

#[test]
fn messages_larger_than_the_socket_buffers_do_not_deadlock() {
    assert_eq!(all_reduce(&[2], 2, 6_000_000, usize::MAX).0[1], expected(0..2, 6_000_000));
}
