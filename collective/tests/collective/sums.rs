use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use lockstep_collective::{Communicator, Result, TcpMesh, Topology, Transport, plan, share};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::{PATIENCE, meshes, on_each_rank};

const WHOLE: usize = 1 << 40;

/// Counts the values that leave this rank's node.
struct Metered {
    mesh: TcpMesh,
    node: Range<usize>,
    crossed: Arc<AtomicUsize>,
}

impl Transport for Metered {
    fn exchange(&mut self, sends: &[(usize, &[f32])], receives: Vec<(usize, &mut [f32])>) -> Result<()> {
        let leaving = sends.iter().filter(|(rank, _)| !self.node.contains(rank)).map(|(_, values)| values.len());
        self.crossed.fetch_add(leaving.sum(), Ordering::Relaxed);
        self.mesh.exchange(sends, receives)
    }
}

/// Magnitudes vary enough for nearly any other order of additions to round differently.
fn term(index: usize, length: usize) -> Vec<f32> {
    (0..length).map(|i| ((index * 131 + i * 17) as f32).sin() * 10f32.powi(((index + i) % 5) as i32)).collect()
}

fn add(a: Vec<f32>, b: Vec<f32>) -> Vec<f32> {
    a.iter().zip(b).map(|(a, b)| a + b).collect()
}

/// The tree by its definition, from the top.
fn expected(span: Range<usize>, length: usize) -> Vec<f32> {
    if span.len() == 1 {
        return term(span.start, length);
    }
    let middle = span.start + span.len().next_power_of_two() / 2;
    add(expected(span.start..middle, length), expected(middle..span.end, length))
}

fn borrowed(buffers: &mut [Vec<f32>]) -> Vec<&mut [f32]> {
    buffers.iter_mut().map(Vec::as_mut_slice).collect()
}

/// A rank's buffers after its last term. What was never written is NaN.
fn accumulated(mine: Range<usize>, terms: usize, length: usize) -> Vec<Vec<f32>> {
    let mut buffers = vec![vec![f32::NAN; length]; plan::buffers_needed(mine.clone(), terms)];
    for index in mine.clone() {
        buffers[0] = term(index, length);
        if let Some(sum) = plan::accumulate(mine.clone(), index, terms, length) {
            sum.add_up(&mut borrowed(&mut buffers));
        }
    }
    buffers
}

/// Each rank's result, and how many values crossed between nodes.
fn all_reduce(nodes: &[usize], terms: usize, length: usize, at_a_time: usize) -> (Vec<Vec<f32>>, usize) {
    let (ranks, crossed) = (nodes.iter().sum(), Arc::new(AtomicUsize::new(0)));
    let slices: Vec<_> = (0..ranks).map(|rank| share(length, ranks, rank)).collect();
    let results = on_each_rank(meshes(ranks, PATIENCE), |rank, mesh| {
        let topology = Topology::new(rank, nodes);
        let first = rank - topology.local_rank();
        let size =
            (first..ranks).take_while(|&other| Topology::new(other, nodes).local_rank() == other - first).count();
        let transport = Metered { mesh, node: first..first + size, crossed: crossed.clone() };
        let mut communicator = Communicator::new(topology, transport).with_chunk_size(at_a_time);
        let mut buffers = accumulated(share(terms, ranks, rank), terms, length);
        communicator.reduce_scatter(&mut borrowed(&mut buffers), terms, &slices).unwrap();
        communicator.all_gather(&mut buffers[0], &slices).unwrap();
        buffers.swap_remove(0)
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
        for result in [WHOLE, at_a_time].into_iter().flat_map(|at_a_time| all_reduce(&nodes, terms, length, at_a_time).0) {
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
fn long_slices_are_summed_along_the_tree() {
    assert!(all_reduce(&[2, 1], 13, 10_007, 2_500).0 == vec![expected(0..13, 10_007); 3]);
}

#[test]
fn the_order_of_additions_shows_in_these_terms() {
    let left_to_right = (0..32).map(|index| term(index, 64)).reduce(add).unwrap();
    assert_ne!(left_to_right, expected(0..32, 64));
}

#[test]
fn a_rank_keeps_one_partial_sum_for_each_level() {
    assert_eq!([0..1, 0..2, 0..32, 10..21].map(|mine| plan::buffers_needed(mine, 32)), [1, 2, 6, 5]);
}

#[test]
fn a_ranks_subtrees_add_up_to_its_terms() {
    let mut buffers = accumulated(3..9, 12, 5);
    plan::add_subtrees(3..9, 12, 5).unwrap().add_up(&mut borrowed(&mut buffers));
    assert_eq!(buffers[0], add(add(term(8, 5), term(3, 5)), expected(4..8, 5)));
}

#[test]
fn nodes_exchange_no_more_than_a_ring_of_nodes_would() {
    for at_a_time in [WHOLE, 7] {
        let (results, crossed) = all_reduce(&[4; 4], 32, 320, at_a_time);
        assert_eq!(results[15], expected(0..32, 320));
        assert_eq!(crossed, 2 * (4 - 1) * 320);
    }
}

#[test]
fn a_gather_reaches_one_rank_alone() {
    let slices = [0..2, 2..3, 3..3, 3..6];
    let results = on_each_rank(meshes(4, PATIENCE), |rank, mesh| {
        let mut buffers = [term(rank, slices[rank].len()), vec![0.0; 6]];
        let mut communicator = Communicator::new(Topology::new(rank, &[4]), mesh);
        communicator.run(&plan::gather(rank, &slices, 1), &mut borrowed(&mut buffers)).unwrap();
        buffers[1].clone()
    });
    assert_eq!(results, [vec![0.0; 6], [term(0, 2), term(1, 1), term(3, 3)].concat(), vec![0.0; 6], vec![0.0; 6]]);
}

#[test]
fn messages_larger_than_the_socket_buffers_do_not_deadlock() {
    assert_eq!(all_reduce(&[2], 2, 6_000_000, WHOLE).0[1], expected(0..2, 6_000_000));
}
