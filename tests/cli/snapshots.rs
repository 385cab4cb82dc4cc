//! Checkpoints in memory: a restart goes on from them, and the run ends as if nothing had happened.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};

use rustix::process::{Signal, kill_process};
use serde_json::Value;

use crate::lab::{ENDLESS, IN_MEMORY, Lab, Running, UNSAVED, train, wait_until};

pub fn last_restart(lab: &Lab) -> Value {
    lab.status("run")["restart_causes"].as_array().unwrap().last().unwrap().clone()
}

fn kill_a_rank(job: &Running) {
    kill_process(job.ranks()[1], Signal::KILL).unwrap();
}

#[test]
fn ranks_go_on_from_memory_however_often_they_die_before_the_first_checkpoint() {
    let lab = Lab::new();
    let recipe = "--set optimizer.ema_decay=0.9";
    let mut job =
        lab.start(&train("run", &format!("{ENDLESS} {recipe} {UNSAVED} --ranks 3 --set recovery.max_restarts=1")));
    for restarts in 1..=2 {
        let kept = lab.next_snapshot("run");
        kill_a_rank(&job);
        job.wait_for_all(&[IN_MEMORY, "samples/s"].repeat(restarts));
        wait_until("the restart's record", || last_restart(&lab)["from_snapshot"] == true);
        assert!(last_restart(&lab)["resumed_from"].as_u64().unwrap() >= kept);
    }
    assert!(lab.names("run/checkpoints").is_empty());

    // What was only in memory is gone with the job, and the run is not taken for one that has lost its checkpoints.
    let ranks = job.ranks();
    job.kill(&ranks);
    lab.train("run", &format!("{ENDLESS} {recipe} --stop-at 5"));
    lab.assert_undisturbed("run", recipe);
}

#[test]
fn a_run_that_resumes_from_memory_has_the_same_weights_best_and_kept_checkpoints() {
    let lab = Lab::new();
    let recipe = "--set optimizer.ema_decay=0.9 --set eval.every=40 --set eval.validation_samples=4 \
                  --set checkpoint.every=25 --set checkpoint.keep_every=25";
    let mut job = lab.start(&train("run", &format!("{ENDLESS} {recipe} --ranks 3")));
    let mut restarts = 0;
    // A checkpoint may be newer than the last snapshot.
    while !job.log().contains(IN_MEMORY) {
        lab.next_snapshot("run");
        kill_a_rank(&job);
        restarts += 1;
        job.wait_for_all(&["resuming", "samples/s"].repeat(restarts));
    }
    job.stop();
    let status = lab.status("run");
    lab.train("whole", &format!("{ENDLESS} {recipe} --stop-at {}", status["step"]));
    lab.assert_same("whole", "run");
    let whole = lab.status("whole");
    assert_eq!([&status["best_step"], &status["checkpoint_steps"]], [&whole["best_step"], &whole["checkpoint_steps"]]);
}

#[test]
fn a_job_that_gives_up_first_saves_its_snapshot() {
    let lab = Lab::new();
    let job = lab.start(&train("run", &format!("{ENDLESS} {UNSAVED} --ranks 2 --set recovery.max_restarts=0")));
    let kept = lab.next_snapshot("run");
    kill_a_rank(&job);
    job.finish().says_once(&["from memory"]).failed(1, &["rank 1 on", "SIGKILL"]);
    let status = lab.status("run");
    assert!(status["state"] == "failed" && status["checkpoint_step"].as_u64().unwrap() >= kept, "{status}");
    lab.assert_undisturbed("run", "");
}

#[test]
fn restarts_do_not_put_off_the_checkpoint_that_the_clock_asks_for() {
    let lab = Lab::new();
    let flags =
        format!("{ENDLESS} {UNSAVED} --ranks 2 --set checkpoint.every_seconds=8 --set recovery.max_restarts=99");
    let mut job = lab.start(&train("run", &flags));
    // No ranks live for as long as that.
    for restarts in 1.. {
        job.wait_for_all(&["samples/s"].repeat(restarts));
        std::thread::sleep(std::time::Duration::from_secs(2));
        if job.log().contains("saved step") {
            break;
        }
        assert!(restarts < 30, "{}", job.log());
        kill_a_rank(&job);
    }
    job.stop();
    lab.assert_undisturbed("run", "");
}

#[test]
fn strangers_at_a_supervisors_ports_get_no_more_than_a_challenge() {
    let lab = Lab::new();
    let mut job = lab.start(&train("run", &format!("{ENDLESS} {UNSAVED} --ranks 2")));
    lab.next_snapshot("run");
    let process = format!("/proc/{}", job.id().as_raw_nonzero());
    let files = std::fs::read_dir(format!("{process}/fd")).unwrap().flatten();
    let sockets = Vec::from_iter(files.filter_map(|file| Some(file.path().read_link().ok()?.display().to_string())));
    // The columns are those of proc_net(5), in which 0A is the state of a listener.
    let table = lab.read(&format!("{process}/net/tcp")) + &lab.read(&format!("{process}/net/tcp6"));
    let rows = table.lines().map(|line| Vec::from_iter(line.split_whitespace()));
    let own = Vec::from_iter(rows.filter(|row| row[3] == "0A" && sockets.contains(&format!("socket:[{}]", row[9]))));
    assert!(!own.is_empty());
    for row in own {
        let port = u16::from_str_radix(row[1].strip_prefix("0100007F:").expect("it is on loopback"), 16).unwrap();
        for request in [&b"{\"Get\":\"\"}\n"[..], &[1; 72], &[b'{'; 100_000]] {
            let (mut stream, mut answer) = (TcpStream::connect(("127.0.0.1", port)).unwrap(), Vec::new());
            stream.write_all(request).and_then(|()| stream.shutdown(Shutdown::Write)).ok();
            stream.read_to_end(&mut answer).ok();
            assert!(answer.len() <= 72);
        }
    }
    kill_a_rank(&job);
    job.wait_for_all(&[IN_MEMORY, "samples/s"]);
    job.stop();
    lab.assert_undisturbed("run", "");
}

#[test]
fn check_counts_their_memory() {
    let lab = Lab::new();
    let memory = |flags: &str| {
        let found = lab.ok(&format!("check fact_small --data data --run run --gpus-per-node 0 {flags}")).stdout;
        let line = found.lines().find(|line| line.contains("memory")).unwrap();
        Some(line.split_once(", and ")?.1.split(' ').next()?.parse::<f64>().unwrap())
    };
    // The weights and two moments of 109 M parameters are 1.22 GiB. A rank has one copy, and each cache two.
    assert_eq!([memory("--nodes 1"), memory("--nodes 2:4")], [Some(3.66), Some(1.53)]);
    assert_eq!(memory("--nodes 1 --set recovery.snapshots=false"), None);
}
