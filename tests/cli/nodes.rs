//! Several supervisors in one job, placed by torchrun's variables, on loopback.

use std::io::Write;
use std::net::{TcpListener, TcpStream};

use rustix::process::Signal;
use serde_json::Value;

use crate::lab::{ENDLESS, Lab, Running, in_order, is_alive, train, wait_until};

pub fn node(lab: &Lab, index: usize, count: usize, flags: &str, more: &[(&str, &str)]) -> Running {
    let (index, count) = (index.to_string(), count.to_string());
    let variables = [("RANK", &*index), ("WORLD_SIZE", &*count), ("MASTER_ADDR", "127.0.0.1")];
    lab.start_with(&train("run", flags), &[&variables, more].concat())
}

fn port(lab: &Lab) -> u16 {
    wait_until("the leader's address", || lab.path("run/attempts/000001.json").exists());
    let attempt: Value = serde_json::from_str(&lab.read("run/attempts/000001.json")).unwrap();
    attempt["rendezvous"]["port"].as_u64().unwrap() as u16
}

#[test]
fn unequal_nodes_in_any_order_agree_with_one_rank() {
    let lab = Lab::new();
    let start = |(index, ranks)| {
        node(&lab, index, 3, &format!("--ranks {ranks}"), &[("SLURMD_NODENAME", &format!("n{index}"))])
    };
    let [_, _, leader] = [(2, 1), (1, 1), (0, 3)].map(start).map(|node| node.finish().exited(0));
    assert!(in_order(&leader.stderr, &["of 1 MiB has a bus bandwidth of", "GB/s", "saved step"]), "{}", leader.stderr);
    leader.says_once(&["5 CPU ranks on 3 nodes", "rank 4 on n2: no GPU, CPUs ", "an all-gather over TCP"]);
    lab.train("whole", "");
    lab.assert_same("whole", "run");
}

#[test]
fn a_signal_to_one_node_stops_all_at_one_saved_step() {
    let lab = Lab::new();
    let flags = format!("{ENDLESS} --set checkpoint.every=0");
    let [mut leader, second, third] = [0, 1, 2].map(|index| node(&lab, index, 3, &flags, &[]));
    leader.wait_for("samples/s");
    third.signal(Signal::USR1);
    [leader, second, third].into_iter().for_each(|node| drop(node.finish().exited(75)));
    assert_eq!(lab.status("run")["step"], lab.status("run")["checkpoint_step"]);
    lab.assert_undisturbed("run", "");
}

#[test]
fn killed_supervisors_rejoin_whatever_order_they_return_in() {
    let lab = Lab::new();
    let flags = format!("{ENDLESS} --ranks 2 --set recovery.replace_seconds=600");
    let start = |index| node(&lab, index, 3, &flags, &[]);
    let [mut leader, second, third] = [0, 1, 2].map(start);
    leader.wait_for("saved step");
    let ranks = second.ranks();
    second.kill(&ranks);
    leader.wait_for_all(&["the supervisor of ranks 2 to 3 on", "is gone", "waiting for number 1"]);
    let second = start(1);
    leader.wait_for_all(&["is gone", "resuming", "saved step"]);

    let (ranks, theirs) = (leader.ranks(), third.ranks());
    leader.kill(&ranks);
    wait_until("the followers to end their ranks", || !theirs.iter().copied().any(is_alive));
    third.kill(&[]);
    let (third, mut leader) = (start(2), start(0));
    leader.wait_for_all(&["resuming", "saved step"]);
    leader.stop();
    [second, third].into_iter().for_each(|node| drop(node.finish().exited(75)));
    lab.assert_undisturbed("run", "");
}

#[test]
fn a_node_that_never_comes_ends_the_job_on_all_the_others() {
    let lab = Lab::new();
    let [leader, second] = [0, 1].map(|index| node(&lab, index, 3, "--set recovery.join_seconds=6", &[]));
    leader.finish().failed(1, &["number 2 of the job's processes did not join within 6 s"]);
    second.finish().exited(1);
}

#[test]
fn strangers_and_garbage_at_the_port_change_nothing() {
    let lab = Lab::new();
    let secret = [("LOCKSTEP_SECRET", "open-sesame")];
    let leader = node(&lab, 0, 2, "--set recovery.min_nodes=2", &secret);
    let address = ("127.0.0.1", port(&lab));
    let greeting_with_unknown_key = [&b"lockstep-join-1\n"[..], &[7; 200]].concat();
    let garbage = [&b""[..], b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n", &[0xff; 50_000], &greeting_with_unknown_key];
    let _held_open = garbage.map(|bytes| {
        let mut stream = TcpStream::connect(address).unwrap();
        stream.write_all(bytes).ok();
        stream
    });
    let stranger = node(&lab, 1, 2, "--set recovery.join_seconds=2", &[("LOCKSTEP_SECRET", "open-barley")]);
    stranger.finish().failed(1, &["could not join the leader", "LOCKSTEP_SECRET"]);

    node(&lab, 1, 2, "", &secret).finish().exited(0);
    assert!(!leader.finish().exited(0).stderr.contains("open-sesame"));
    lab.spawn(std::process::Command::new("grep").args(["-r", "open-sesame", "run"])).finish().exited(1);
    lab.train("whole", "");
    lab.assert_same("whole", "run");
}

#[test]
fn a_busy_port_is_named_at_once() {
    let (lab, busy) = (Lab::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    let port = busy.local_addr().unwrap().port().to_string();
    node(&lab, 0, 2, "", &[("MASTER_PORT", &port)]).finish().failed(2, &[&format!("port {port}"), "MASTER_PORT"]);
    assert!(!lab.path("run").exists());
}

#[test]
fn two_jobs_on_one_machine_never_mix() {
    let lab = Lab::new();
    let start = |(run, seed, index): (&str, u8, &str)| {
        let variables = [("RANK", index), ("WORLD_SIZE", "2"), ("LOCAL_RANK", index), ("LOCAL_WORLD_SIZE", "2")];
        lab.start_with(&train(run, &format!("--set seed={seed}")), &variables)
    };
    [("a", 0, "0"), ("b", 1, "1"), ("b", 1, "0"), ("a", 0, "1")]
        .map(start)
        .into_iter()
        .for_each(|node| drop(node.finish().exited(0)));
    for (run, seed) in [("a", 0), ("b", 1)] {
        lab.train(&format!("{run}-alone"), &format!("--set seed={seed}"));
        lab.assert_same(&format!("{run}-alone"), run);
    }
}

#[test]
fn every_process_of_a_second_job_on_a_live_run_is_refused() {
    let lab = Lab::new();
    let flags = format!("{ENDLESS} --set recovery.silence_seconds=5");
    let [mut leader, follower] = [0, 1].map(|index| node(&lab, index, 2, &flags, &[]));
    leader.wait_for("saved step");
    let twin = node(&lab, 1, 2, &flags, &[]);
    for other in [0, 1].map(|index| node(&lab, index, 2, &flags, &[("LOCKSTEP_JOB", "other")])) {
        other.finish().failed(2, &["is being written by another job"]);
    }
    twin.finish().failed(2, &["another process is number 1"]);
    leader.stop();
    follower.finish().exited(75);
    assert_eq!(lab.status("run")["restarts"], 0);
}

#[test]
fn bad_input_ends_every_node_with_2() {
    let lab = Lab::new();
    for node in [0, 1].map(|index| node(&lab, index, 2, "--ranks 5", &[])) {
        node.finish().failed(2, &["cannot be split over 10 ranks"]);
    }
    let shard = lab.find("data/shards", "episode-000000");
    lab.corrupt_latents(&shard);
    for node in [0, 1].map(|index| node(&lab, index, 2, "", &[])) {
        node.finish().failed(2, &[&shard, "corrupt"]);
    }
}
