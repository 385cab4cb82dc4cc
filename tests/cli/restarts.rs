//! Ranks that die, freeze, hang, lag or diverge.

use std::fs;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};

use crate::lab::{ENDLESS, Lab, is_alive, train, wait_until};

#[test]
fn a_killed_or_frozen_rank_is_named_and_all_restart() {
    let lab = Lab::new();
    let mut job = lab.start(&train("run", &format!("{ENDLESS} --ranks 3 --set recovery.silence_seconds=5")));
    job.wait_for("saved step");
    let mut ranks = job.ranks();
    kill_process(ranks[1], Signal::KILL).unwrap();
    job.wait_for_all(&["rank 1 on", "SIGKILL", "resuming from step", "saved step"]);
    ranks.extend(job.ranks());
    kill_process(ranks[5], Signal::STOP).unwrap();
    job.wait_for_all(&["rank 2 on", "has been silent for 5 s", "resuming from step", "saved step"]);
    assert!(!ranks.into_iter().any(is_alive));

    assert!(!job.stop().says_once(&["SIGKILL", "silent"]).stderr.contains("lost the connection"));
    assert_eq!(lab.status("run")["restarts"], 2);
    lab.assert_undisturbed("run", "");
}

#[test]
fn a_lasting_fault_uses_up_the_budget_and_the_first_cause_is_told() {
    let lab = Lab::new();
    let flags = format!("{ENDLESS} --ranks 3 --set checkpoint.every=0 --set recovery.max_restarts=2");
    let flags = format!("{flags} --set recovery.snapshots=false");
    let (mut job, mut everyone) = (lab.start(&train("run", &flags)), Vec::new());
    for (restarts, victim) in [2, 0, 1].into_iter().enumerate() {
        job.wait_for_all(&[&["restarting"; 2][..restarts], &["samples/s"]].concat());
        let ranks = job.ranks();
        if restarts == 0 {
            fs::write(format!("/proc/{}/fd/2", ranks[victim].as_raw_nonzero()), "the GPU has fallen off the bus\n")
                .unwrap();
        }
        kill_process(ranks[victim], Signal::KILL).unwrap();
        everyone.extend(ranks);
    }
    let host = lab.call("uname -n");
    let first = format!("error: rank 2 on {host} ended with");
    job.finish()
        .failed(1, &[&first, "last lines were:\n    the GPU has fallen off the bus", "gave up after 2 restarts"]);
    assert!(!everyone.into_iter().any(is_alive));
    let status = lab.status("run");
    assert_eq!((&status["state"], &status["restarts"]), (&"failed".into(), &2.into()));
    assert!(status["cause"].as_str().unwrap().starts_with("rank 2"));
}

#[test]
fn a_rank_that_beats_but_never_moves_on_is_a_hang() {
    let lab = Lab::new();
    lab.train("run", "--stop-at 4");
    // Opening a pipe waits for ever, as a dead network file system does.
    let file = lab.find("run/checkpoints/step-00000004", "weights");
    fs::remove_file(lab.path(&file)).unwrap();
    lab.call(&format!("mkfifo {file}"));
    let limits = "--set recovery.hang_seconds=1 --set collective.timeout_seconds=3 --set recovery.max_restarts=0";
    lab.run(&train("run", limits)).failed(1, &["rank 0 on", "has hung for 3 s", "while starting"]);
}

#[test]
fn a_slow_rank_is_named() {
    let lab = Lab::new();
    let mut job = lab.start(&train("run", &format!("{ENDLESS} --ranks 3 --set batch.global=24")));
    job.wait_for("samples/s");
    let slow = job.ranks()[1];
    wait_until("the warning", || {
        kill_process(slow, Signal::STOP).unwrap();
        std::thread::sleep(Duration::from_millis(40));
        kill_process(slow, Signal::CONT).unwrap();
        job.log().lines().any(|line| line.contains("rank 1 on") && line.contains("is slow"))
    });
    job.stop();
    assert_eq!(lab.status("run")["restarts"], 0);
}

/// Flips one bit of every copy of `pattern` in a process's memory.
fn flip(process: Pid, pattern: &[u8]) {
    let folder = format!("/proc/{}", process.as_raw_nonzero());
    let memory = File::options().read(true).write(true).open(format!("{folder}/mem")).unwrap();
    let (pages, maps) =
        (File::open(format!("{folder}/pagemap")).unwrap(), fs::read_to_string(format!("{folder}/maps")));
    for line in maps.unwrap().lines().filter(|line| line.contains(" rw-p 00000000")) {
        let bounds: Vec<_> =
            line.split(['-', ' ']).take(2).map(|text| u64::from_str_radix(text, 16).unwrap()).collect();
        for page in (bounds[0]..bounds[1]).step_by(4096) {
            let (mut entry, mut bytes) = ([0; 8], [0; 4096]);
            let is_present = pages.read_exact_at(&mut entry, page / 4096 * 8).is_ok() && entry[7] & 0x80 != 0;
            if is_present && memory.read_exact_at(&mut bytes, page).is_ok() {
                for at in (0..4096).step_by(16).filter(|&at| bytes[at..].starts_with(pattern)) {
                    memory.write_all_at(&[pattern[0] ^ 1], page + at as u64).unwrap();
                }
            }
        }
    }
}

#[test]
fn a_replica_with_a_flipped_bit_is_named_and_never_saved() {
    let lab = Lab::new();
    // While every step is skipped, the weights stay as the checkpoint has them.
    let flags = format!("{ENDLESS} --ranks 3 --set optimizer.skip_grad_norm=0 --set optimizer.max_skips=100000");
    lab.train("run", &format!("{flags} --stop-at 1"));
    let file = fs::read(lab.path(&lab.find("run/checkpoints/step-00000001", "weights"))).unwrap();
    let tensors = safetensors::SafeTensors::deserialize(&file).unwrap().tensors();
    let (_, random) = tensors.iter().find(|(_, tensor)| tensor.shape().len() == 2 && tensor.data()[0] != 0).unwrap();

    let mut job = lab.start(&train("run", &flags));
    job.wait_for("step 3 was skipped");
    flip(job.ranks()[1], &random.data()[..16]);
    job.signal(Signal::TERM);
    job.finish().failed(1, &["the weights of rank 1 on", "have diverged"]);
    assert_eq!(lab.status("run")["checkpoint_step"], 1);
}
