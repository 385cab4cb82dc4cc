//! Hosts in network namespaces of their own, on a switch from which each one's cable can be pulled. All see the run.

use std::process::Command;

use rustix::process::Signal;

use crate::lab::{ENDLESS, IN_MEMORY, LOCKSTEP, Lab, Running, UNSAVED, in_order, train};

const HOSTS: usize = 3;

/// The last namespace is the switch's.
struct Hosts<'a>(&'a Lab, [String; HOSTS + 1]);

impl<'a> Hosts<'a> {
    fn new(lab: &'a Lab) -> Self {
        let hosts = Hosts(lab, std::array::from_fn(|index| format!("lockstep-host-{}-{index}", std::process::id())));
        hosts.1.iter().for_each(|name| drop(lab.call(&format!("ip netns add {name}"))));
        let switch = &hosts.1[HOSTS];
        lab.call(&format!("ip -n {switch} link add name switch up type bridge"));
        for (index, name) in hosts.1[..HOSTS].iter().enumerate() {
            lab.call(&format!("ip link add cable netns {name} type veth peer port{index} netns {switch}"));
            lab.call(&format!("ip -n {switch} link set port{index} master switch up"));
            for command in
                [&format!("address add 10.7.0.{}/24 dev cable", index + 1), "link set lo up", "link set cable up"]
            {
                lab.call(&format!("ip -n {name} {command}"));
            }
        }
        hosts
    }

    /// Nothing names the leader's address: the others read it from the run.
    fn start(&self, index: usize, line: &str) -> Running {
        let mut command = Command::new("ip");
        command.args(["netns", "exec", &self.1[index], LOCKSTEP]).args(line.split_whitespace());
        command.env("RANK", index.to_string()).env("WORLD_SIZE", HOSTS.to_string());
        self.0.spawn(command.env("LOCKSTEP_NODE", format!("n{index}")))
    }

    /// The host keeps its link, and its packets are lost.
    fn plug(&self, index: usize, is_in: bool) {
        let master = if is_in { "master switch" } else { "nomaster" };
        self.0.call(&format!("ip -n {} link set port{index} {master}", self.1[HOSTS]));
    }
}

impl Drop for Hosts<'_> {
    fn drop(&mut self) {
        self.1.iter().for_each(|name| drop(Command::new("ip").args(["netns", "delete", name]).status()));
    }
}

#[test]
#[ignore = "run tests/cluster/run"]
fn the_larger_side_of_a_partition_goes_on_whichever_has_the_leader() {
    let lab = Lab::new();
    let hosts = Hosts::new(&lab);
    let line = train("run", &format!("{ENDLESS} {UNSAVED} --ranks 2 --set recovery.silence_seconds=4"));
    let [mut first, second, mut third] = [0, 1, 2].map(|index| hosts.start(index, &line));
    lab.next_snapshot("run");
    hosts.plug(2, false);
    first.wait_for_all(&["ranks 4 to 5 on n2 has been silent for 4 s", "2 of 3 nodes: n0, n1", IN_MEMORY]);
    third.wait_for("the leader has gone silent");
    lab.next_snapshot("run");
    assert!(third.ranks().is_empty() && !third.log().contains("leads the job"));
    hosts.plug(2, true);
    first.wait_for_all(&["n2 has joined", "3 of 3 nodes", "samples/s"]);

    lab.next_snapshot("run");
    hosts.plug(0, false);
    lab.wait_for_log("run", &["leads the job from now on", "2 of 3 nodes: n1, n2", IN_MEMORY, "samples/s"]);
    first.wait_for("has taken the lead");
    hosts.plug(0, true);
    lab.wait_for_log("run", &["n0 has joined", "3 of 3 nodes", "samples/s"]);
    assert!(!in_order(&first.log(), &["3 of 3 nodes", "samples/s", "silent", "samples/s"]), "{}", first.log());

    first.signal(Signal::TERM);
    [first, second, third].into_iter().for_each(|node| drop(node.finish().exited(75)));
    lab.assert_undisturbed("run", "");
}
