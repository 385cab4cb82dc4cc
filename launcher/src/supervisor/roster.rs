//! The supervisors that run one attempt's ranks, and which ranks and caches each has.

use std::net::{IpAddr, SocketAddr};
use std::ops::Range;

use lockstep_collective::share;
use lockstep_trainer::job::Job;
use lockstep_trainer::snapshot::CacheAddress;

use crate::protocol::{Assignment, Hello, NodeId};

pub struct Member {
    pub hello: Hello,
    /// Where the others reach it.
    pub address: IpAddr,
}

pub struct Roster {
    members: Vec<Member>,
    per_node: usize,
    /// Each rank's member.
    owners: Vec<usize>,
}

impl Member {
    pub fn cache(&self) -> CacheAddress {
        let (port, secret) = self.hello.cache.clone();
        CacheAddress { address: SocketAddr::new(self.address, port), secret }
    }

    fn shares_network(&self, other: &Member) -> bool {
        (&self.hello.id.name, self.address) == (&other.hello.id.name, other.address)
    }
}

impl Roster {
    /// `per_node` supervisors make a node.
    pub fn new(members: Vec<Member>, per_node: usize) -> Roster {
        let owners = members.iter().enumerate().flat_map(|(at, member)| vec![at; member.hello.ranks]).collect();
        Roster { members, per_node, owners }
    }

    pub fn ids(&self) -> Vec<NodeId> {
        self.members.iter().map(|member| member.hello.id.clone()).collect()
    }

    pub fn ranks(&self) -> usize {
        self.owners.len()
    }

    pub fn node_of(&self, rank: usize) -> &NodeId {
        &self.members[self.owners[rank]].hello.id
    }

    /// Empty for a supervisor that runs none.
    pub fn ranks_of(&self, node: &NodeId) -> Range<usize> {
        let before = |end: usize| self.owners.partition_point(|&owner| self.members[owner].hello.id.index < end);
        before(node.index)..before(node.index + 1)
    }

    /// The name of each node.
    pub fn names(&self) -> Vec<String> {
        let mut names = Vec::from_iter(self.members.iter().map(|member| member.hello.id.name.clone()));
        if self.per_node > 1 {
            names.dedup();
        }
        names
    }

    /// How many ranks each machine has.
    pub fn machines(&self) -> Vec<usize> {
        let machines = self.members.chunk_by(Member::shares_network);
        machines.map(|members| members.iter().map(|member| member.hello.ranks).sum()).collect()
    }

    /// A step's time without this node, over that with it. A step lasts as long as the largest share of micro-batches,
    /// and the node takes `slowness` times as long as the others for each of its own.
    pub fn slowdown_without(&self, node: &NodeId, slowness: f64, micro_batches: usize) -> f64 {
        let (own, all) = (self.ranks_of(node), self.ranks());
        let largest = |ranks: usize| micro_batches.div_ceil(ranks.max(1)) as f64;
        let without = largest(all - own.len());
        let own_share = own.map(|rank| share(micro_batches, all, rank).len()).max().unwrap_or(0);
        without / largest(all).max(slowness * own_share as f64)
    }

    /// A node that has too little memory for snapshots beside its ranks, and the bytes that each rank's would take.
    pub fn lacks_room(&self, job: &Job) -> Option<(&NodeId, usize)> {
        let snapshots = job.snapshot_bytes(self.members.len().min(2), job.hardware.gpus > 0);
        let is_short = |machine: &&[Member]| {
            let ranks: usize = machine.iter().map(|member| member.hello.ranks).sum();
            // The rest is for what the estimate leaves out.
            ranks * (job.working_bytes + snapshots) > machine[0].hello.memory / 4 * 3
        };
        self.members.chunk_by(Member::shares_network).find(is_short).map(|machine| (&machine[0].hello.id, snapshots))
    }

    /// The member that holds a second copy of this one's shares: on another machine, if there is any.
    fn peer(&self, at: usize) -> Option<&Member> {
        let count = self.members.len();
        let others = (0..count).map(|step| (at + self.per_node + step) % count).filter(|&other| other != at);
        let mut others = others.map(|other| &self.members[other]);
        let name = &self.members[at].hello.id.name;
        others.clone().find(|other| other.hello.id.name != *name).or(others.next())
    }

    /// Each member's number, and its part.
    pub fn assignments(&self, job: &Job) -> Vec<(usize, Assignment)> {
        let neighbours: Vec<usize> = job.nodes.iter().flat_map(|&ranks| vec![ranks; ranks]).collect();
        let assign = |(at, member): (usize, &Member)| {
            let first_rank = self.ranks_of(&member.hello.id).start;
            let holders = [Some(member), self.peer(at)].into_iter().flatten().filter(|_| job.config.recovery.snapshots);
            let caches = holders.map(Member::cache).collect();
            let ranks_on_node = neighbours[first_rank];
            (member.hello.id.index, Assignment { first_rank, ranks_on_node, address: member.address, caches })
        };
        self.members.iter().enumerate().map(assign).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    /// A letter for each supervisor's machine. Their numbers are even.
    fn roster(machines: &str, ranks: usize, per_node: usize) -> Roster {
        let member = |(at, name): (usize, char)| {
            let id = NodeId { index: 2 * at, name: name.into() };
            let hello =
                Hello { version: String::new(), id, ranks, has_gpus: false, memory: 0, cache: Default::default() };
            Member { hello, address: Ipv4Addr::LOCALHOST.into() }
        };
        Roster::new(machines.chars().enumerate().map(member).collect(), per_node)
    }

    #[test]
    fn a_second_copy_is_on_another_machine_if_there_is_one() {
        let peers = |machines: &str, per_node| {
            let roster = roster(machines, 1, per_node);
            Vec::from_iter((0..machines.len()).filter_map(|at| Some(roster.peer(at)?.hello.id.index / 2)))
        };
        assert_eq!(peers("a", 1), [0; 0]);
        assert_eq!(peers("abc", 1), [1, 2, 0]);
        assert_eq!(peers("aaa", 1), [1, 2, 0]);
        assert_eq!(peers("aab", 1), [2, 2, 0]);
        assert_eq!(peers("aabb", 2), [2, 3, 0, 1]);
        assert_eq!(peers("aa", 2), [1, 0]);
    }

    #[test]
    fn the_cost_of_leaving_a_node_out_goes_by_whole_micro_batches() {
        let roster = roster("abcd", 8, 1);
        let node = roster.node_of(8);
        assert_eq!((node.index, roster.ranks_of(node)), (2, 8..16));
        assert!(roster.ranks_of(&NodeId { index: 3, name: "e".into() }).is_empty());
        let slowdown = |slowness, micro_batches| roster.slowdown_without(node, slowness, micro_batches);
        assert_eq!([slowdown(1.0, 32), slowdown(1.6, 32), slowdown(4.0, 32)], [2.0, 1.25, 0.5]);
        assert_eq!([slowdown(1.0, 96), slowdown(2.0, 96)], [4.0 / 3.0, 4.0 / 6.0]);
    }
}
