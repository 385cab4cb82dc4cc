//! Hosts in network namespaces of their own, with a cable between them that can be pulled.

use std::process::Command;

use crate::lab::{ENDLESS, LOCKSTEP, Lab, Running, train};

struct Hosts<'a>(&'a Lab, [String; 2]);

impl<'a> Hosts<'a> {
    fn new(lab: &'a Lab) -> Self {
        let hosts = Hosts(lab, [0, 1].map(|index| format!("lockstep-host-{}-{index}", std::process::id())));
        let [first, second] = hosts.1.each_ref().map(|name| (lab.call(&format!("ip netns add {name}")), name).1);
        lab.call(&format!("ip link add cable netns {first} type veth peer cable netns {second}"));
        for (index, name) in hosts.1.iter().enumerate() {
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
        self.0.spawn(command.env("RANK", index.to_string()).env("WORLD_SIZE", "2"))
    }

    fn set_cable(&self, state: &str) {
        self.0.call(&format!("ip -n {} link set cable {state}", self.1[1]));
    }
}

impl Drop for Hosts<'_> {
    fn drop(&mut self) {
        self.1.iter().for_each(|name| drop(Command::new("ip").args(["netns", "delete", name]).status()));
    }
}

#[test]
#[ignore = "run tests/cluster/run"]
fn a_partition_is_noticed_on_both_sides_and_heals() {
    let lab = Lab::new();
    let hosts = Hosts::new(&lab);
    let line = train("run", &format!("{ENDLESS} --ranks 3 --set recovery.silence_seconds=4"));
    let [mut leader, mut follower] = [0, 1].map(|index| hosts.start(index, &line));
    leader.wait_for_all(&["6 CPU ranks on 2 nodes", "saved step"]);
    hosts.set_cable("down");
    leader.wait_for_all(&["the supervisor of ranks 3 to 5", "silent for 4 s", "waiting for number 1"]);
    follower.wait_for("the leader has gone silent");
    assert!(leader.ranks().is_empty() && follower.ranks().is_empty());

    hosts.set_cable("up");
    leader.wait_for_all(&["silent", "resuming", "saved step"]);
    follower.stop();
    leader.finish().exited(75);
    lab.assert_undisturbed("run", "");
}
