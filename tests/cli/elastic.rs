//! A job that loses nodes, its leader among them, and takes others in.

use std::time::Duration;

use rustix::process::{Signal, kill_process};
use serde_json::Value;

use crate::lab::{ENDLESS, IN_MEMORY, Lab, Running, UNSAVED, in_order, wait_until};
use crate::nodes::node;
use crate::recordings::{PLAIN, Recording, wave};
use crate::snapshots::last_restart;

fn start(lab: &Lab, index: usize, count: usize, flags: &str) -> Running {
    let flags = format!("{ENDLESS} {UNSAVED} --set recovery.replace_seconds=1 {flags}");
    node(lab, index, count, &flags, &[("LOCKSTEP_NODE", &format!("n{index}"))])
}

fn lose(node: Running) {
    let ranks = node.ranks();
    node.kill(&ranks);
}

fn stop(nodes: impl IntoIterator<Item = Running>) {
    let nodes = Vec::from_iter(nodes);
    nodes[0].signal(Signal::TERM);
    nodes.into_iter().for_each(|node| drop(node.finish().exited(75)));
}

fn counts(lab: &Lab) -> Vec<u64> {
    let count = |change: &Value| change["nodes"].as_u64().unwrap();
    lab.status("run")["node_history"].as_array().unwrap().iter().map(count).collect()
}

#[test]
fn a_job_shrinks_outlives_its_leader_and_grows_back() {
    let lab = Lab::new();
    let [first, second, third, fourth] = [0, 1, 2, 3].map(|index| start(&lab, index, 4, "--ranks 2"));
    let kept = lab.next_snapshot("run");
    lose(third);
    lab.wait_for_log("run", &["ranks 4 to 5 on n2 is gone", "going on with 3 of 4 nodes: n0, n1, n3", IN_MEMORY]);
    assert!(last_restart(&lab)["resumed_from"].as_u64().unwrap() >= kept);

    let kept = lab.next_snapshot("run");
    // The metrics of this time are in no store yet.
    std::thread::sleep(Duration::from_secs(2));
    lose(first);
    lab.wait_for_log("run", &["leads the job from now on", "going on with 2 of 4 nodes: n1, n3", IN_MEMORY]);
    assert!(last_restart(&lab)["resumed_from"].as_u64().unwrap() >= kept);

    let [first, third] = [0, 2].map(|index| start(&lab, index, 4, "--ranks 1"));
    lab.wait_for_log("run", &["has joined", "going on with 4 of 4 nodes", "samples/s"]);
    stop([first, second, third, fourth]);
    lab.assert_undisturbed("run", "");

    let (status, counts) = (lab.status("run"), counts(&lab));
    assert_eq!((&counts[..3], counts.last(), &status["nodes"]), (&[4, 3, 2][..], Some(&4), &4.into()));
    let lost = |restart: &Value| restart["step"].as_u64().unwrap() - restart["resumed_from"].as_u64().unwrap();
    let restarts = status["restart_causes"].as_array().unwrap();
    assert_eq!(status["steps_lost"], restarts[..2].iter().map(lost).sum::<u64>(), "{status}");
    let text = lab.ok("status run").stdout;
    assert!(in_order(&text, &["4 (4 from step 1, 3 from step", "steps lost", "the leader on"]), "{text}");
    lab.ok("report run --out report.html");
    assert!(in_order(&lab.read("report.html"), &["steps lost", "nodes by step", ", in memory"]));
}

#[test]
fn with_too_few_nodes_a_job_saves_what_it_has_and_waits() {
    let lab = Lab::new();
    let start = |index| start(&lab, index, 3, "--set recovery.min_nodes=3");
    let [mut leader, second, third] = [0, 1, 2].map(start);
    let kept = lab.next_snapshot("run");
    lose(third);
    leader.wait_for_all(&["is gone", "from memory", "saved step"]);
    let saved = lab.status("run")["checkpoint_step"].as_u64().unwrap();
    assert!(saved >= kept && lab.metrics("run").len() as u64 == saved);

    let third = start(2);
    leader.wait_for_all(&["saved step", &format!("resuming from step {saved}"), "samples/s"]);
    stop([leader, second, third]);
    lab.assert_undisturbed("run", "");
}

#[test]
fn a_leader_that_was_frozen_writes_nothing_more_and_follows_its_successor() {
    let lab = Lab::new();
    let [mut first, mut second] = [0, 1].map(|index| start(&lab, index, 2, "--set recovery.silence_seconds=5"));
    lab.next_snapshot("run");
    first.signal(Signal::STOP);
    second.wait_for_all(&["has gone silent", "leads the job from now on", IN_MEMORY, "saved step"]);
    let own_files =
        || ["attempts/000001.json", "metrics/000001-00000001.jsonl"].map(|key| lab.read(&format!("run/{key}")));
    let before = own_files();
    first.signal(Signal::CONT);
    first.wait_for_all(&["has taken the lead", "the leader, number 1"]);
    second.wait_for_all(&["n0 has joined", "going on with 2 of 2 nodes", "samples/s"]);
    stop([first, second]);
    assert_eq!(own_files(), before);
    lab.assert_undisturbed("run", "");
}

#[test]
fn a_job_starts_with_the_nodes_that_come_even_without_number_0() {
    let lab = Lab::new();
    let [second, third] = [1, 2].map(|index| node(&lab, index, 3, "--set recovery.min_nodes=2", &[]));
    let logs = [second, third].map(|node| node.finish().exited(0).stderr).concat();
    assert!(logs.contains("going on with 2 of 3 nodes"), "{logs}");
    lab.train("whole", "");
    lab.assert_same("whole", "run");
}

#[test]
fn a_node_that_keeps_failing_is_left_out_until_the_job_needs_it() {
    let lab = Lab::new();
    let flags = "--set batch.global=2 --set recovery.snapshots=false --set recovery.max_restarts=2";
    let [mut leader, mut second] = [0, 1].map(|index| start(&lab, index, 2, flags));
    for faults in 1..=3 {
        leader.wait_for_all(&[&["restarting"; 2][..faults - 1], &["samples/s"]].concat());
        kill_process(second.ranks()[0], Signal::KILL).unwrap();
    }
    leader.wait_for_all(&["n1 keeps failing", "going on with 1 of 2 nodes: n0", "samples/s"]);
    assert!(second.ranks().is_empty());
    lose(leader);
    second.wait_for_all(&["going on with 1 of 2 nodes: n1", "samples/s"]);
    stop([second]);
    lab.assert_undisturbed("run", "--set batch.global=2");
}

#[test]
fn a_node_that_stays_slow_is_left_out() {
    let lab = Lab::new();
    let [mut leader, second, third] = [0, 1, 2].map(|index| start(&lab, index, 3, "--set batch.global=24"));
    leader.wait_for("samples/s");
    let slow = second.ranks()[0];
    wait_until("the verdict", || {
        kill_process(slow, Signal::STOP).ok();
        std::thread::sleep(Duration::from_millis(40));
        kill_process(slow, Signal::CONT).ok();
        leader.log().contains("the job is faster without it")
    });
    leader.wait_for_all(&["n1 takes", "n1 is left out", "going on with 2 of 3 nodes: n0, n2", "samples/s"]);
    stop([second, leader, third]);
    assert_eq!(lab.status("run")["steps_lost"], 0);
    lab.assert_undisturbed("run", "--set batch.global=24");
}

#[test]
fn a_new_leader_keeps_the_jobs_first_weights_and_data_although_both_sources_have_moved_on() {
    let lab = Lab::empty();
    PLAIN.import(&lab, "data", "--holdout 1");
    lab.train("source", "--stop-at 4");
    ["data", "source"].into_iter().for_each(|name| drop(lab.call(&format!("cp -r {name} {name}-then"))));
    let [first, mut second] = [0, 1].map(|index| start(&lab, index, 2, "--init source --accept-changes --newest-data"));
    lab.next_snapshot("run");
    lab.train("source", "--stop-at 8");
    let later = |episode, row| wave(episode + 10, row);
    let more = Recording { tasks: &["move"; 2], state: &[("x", &later)], action: &[("x", &later)], ..PLAIN };
    more.import(&lab, "data", "--append --holdout-ids 1");

    let ranks = first.ranks();
    first.kill(&ranks);
    second.wait_for_all(&["leads the job", IN_MEMORY, "samples/s"]);
    stop([second]);
    let step = &lab.status("run")["step"];
    lab.ok(&format!("train quick.toml --data data-then --run whole {ENDLESS} --init source-then --stop-at {step}"));
    lab.assert_same("whole", "run");
}

#[test]
fn a_node_that_does_not_fit_a_running_job_is_given_no_work() {
    let lab = Lab::new();
    let [mut leader, second] = [0, 1].map(|index| start(&lab, index, 2, "--ranks 2"));
    leader.wait_for("samples/s");
    lose(second);
    leader.wait_for_all(&["1 of 2 nodes", "samples/s"]);
    let second = start(&lab, 1, 2, "--ranks 7");
    leader.wait_for("cannot be split over 9 ranks, so the job goes on without n1");
    stop([leader, second]);
    lab.assert_undisturbed("run", "");
}

#[test]
fn nobody_takes_over_a_job_that_was_told_to_stop_and_a_node_that_was_away_learns_of_its_end() {
    let lab = Lab::new();
    let flags = "--set recovery.silence_seconds=5";
    let [mut leader, second] = [0, 1].map(|index| start(&lab, index, 2, flags));
    leader.wait_for("samples/s");
    second.signal(Signal::STOP);
    leader.wait_for_all(&["1 of 2 nodes", "samples/s"]);
    leader.stop();
    second.signal(Signal::CONT);
    second.finish().exited(75);

    let [mut leader, second] = [0, 1].map(|index| start(&lab, index, 2, flags));
    leader.wait_for("samples/s");
    // The save cannot end, so the leader dies in the middle of it.
    kill_process(leader.ranks()[0], Signal::STOP).unwrap();
    leader.signal(Signal::TERM);
    leader.wait_for("saving and stopping");
    std::thread::sleep(Duration::from_secs(1));
    lose(leader);
    second.finish().failed(1, &["lost the leader before it had saved"]);
}
