//! `status`, `logs` and `report`, from the store alone.

use rustix::process::{Signal, kill_process};
use serde_json::{Value, json};

use crate::lab::{ENDLESS, Lab, in_order, train, wait_until};

fn timestamps(lab: &Lab, run: &str) -> Vec<f64> {
    let timestamp = |line: &str| serde_json::from_str::<Value>(line).unwrap()["perf/timestamp"].as_f64().unwrap();
    lab.ok(&format!("metrics {run}")).stdout.lines().map(timestamp).collect()
}

#[test]
fn status_and_logs_tell_each_restart_with_its_cause() {
    let lab = Lab::new();
    let flags = format!("{ENDLESS} --ranks 2 --video-steps 3");
    lab.train("run", &format!("{flags} --stop-at 4"));
    let mut job = lab.start(&train("run", &format!("{flags} --set checkpoint.every=0")));
    job.wait_for("step 6, held-out error");
    let (watching, following) = (lab.start("status run --watch --json"), lab.start("logs run --follow"));
    kill_process(job.ranks()[1], Signal::KILL).unwrap();
    job.wait_for_all(&["restarting all ranks", "step 6, held-out error"]);
    let live = lab.status("run");
    assert_eq!(live["state"], "running");
    assert!(live["seconds_left"].as_f64().unwrap() > 0.0);
    job.stop();

    let (followed, log) = (following.finish().exited(0).stdout, lab.ok("logs run").stdout);
    assert_eq!(followed, log);
    assert!(in_order(&log, &["saved step 4", "rank 1 on", "restarting all ranks", "the job has stopped"]), "{log}");
    let last: Value = serde_json::from_str(watching.finish().exited(0).stdout.lines().last().unwrap()).unwrap();
    assert_eq!(last, lab.status("run"));
    let [first, second] = [0, 1].map(|rank| lab.ok(&format!("logs run --rank {rank}")).stdout);
    assert!(second.contains("SIGKILL") && !first.contains("SIGKILL") && !log.contains("is process"), "{second}");
    assert_eq!(first.matches("is process").count(), 3, "{first}");
    lab.run("logs run --rank 2").failed(2, &["nothing of a rank 2"]);

    let mut job = lab.start(&train("run", &flags));
    job.wait_for("saved step");
    let ranks = job.ranks();
    job.kill(&ranks);
    let dead = lab.status("run");
    assert_eq!(dead["state"], "dead");
    lab.train("run", &format!("{flags} --stop-at {}", dead["step"].as_u64().unwrap() + 1));
    let (status, text) = (lab.status("run"), lab.ok("status run").stdout);
    let causes = ["after step 4: stopped by --stop-at", "SIGKILL", "stopped by a signal", "died without a word"];
    assert!(in_order(&text, &causes) && in_order(&text, &["time left", "best", "wall time", "redone"]), "{text}");
    let lost = |restart: &Value| restart["step"].as_u64().unwrap() - restart["resumed_from"].as_u64().unwrap();
    let lost: Vec<u64> = status["restart_causes"].as_array().unwrap().iter().map(lost).collect();
    assert!(lost.len() == 4 && lost[1] >= 2 && status["steps_lost"] == lost.iter().sum::<u64>(), "{status}");

    let seconds: Vec<f64> = status["seconds"].as_object().unwrap().values().map(|x| x.as_f64().unwrap()).collect();
    let attempt =
        |number| serde_json::from_str::<Value>(&lab.read(&format!("run/attempts/00000{number}.json"))).unwrap();
    let wall = attempt(5)["heartbeat"].as_f64().unwrap() - attempt(1)["timing"]["began"].as_f64().unwrap();
    assert!(seconds.iter().all(|&part| part > 0.0) && (seconds.iter().sum::<f64>() - wall).abs() < 0.01, "{status}");
}

#[test]
fn steps_are_stored_at_heartbeats_and_never_for_their_number() {
    let lab = Lab::new();
    let job = lab
        .start(&train("run", &format!("{ENDLESS} --set batch.global=1 --set model.blocks=1 --set checkpoint.every=0")));
    wait_until("a second file of metrics", || {
        lab.names("run/metrics").iter().filter(|name| name.ends_with("l")).count() > 1
    });
    job.stop();
    // A file ends only at a heartbeat, and those are 5 s apart.
    let (times, names) = (timestamps(&lab, "run"), lab.names("run/metrics"));
    assert!((names.len() - 2) as f64 <= (times[times.len() - 1] - times[0]) / 5.0 + 1.0, "{names:?}");
    assert_eq!(times.len() as u64, lab.status("run")["step"]);
}

#[test]
fn a_report_of_many_steps_is_small_and_keeps_a_single_spike() {
    let lab = Lab::new();
    lab.train("run", &format!("{ENDLESS} --stop-at 1"));
    let mut attempt: Value = serde_json::from_str(&lab.read("run/attempts/000001.json")).unwrap();
    attempt["step"] = 100_000.into();
    lab.write("run/attempts/000001.json", attempt.to_string());
    let row = |step: u64| {
        let (norm, skipped) = if step == 41_207 { (777.0, 1) } else { (1.0 / step as f64, 0) };
        format!("{}\n", json!({"step": step, "train/grad_norm": norm, "train/skipped": skipped}))
    };
    lab.write("run/metrics/000001-00000001.jsonl", (1..=100_000).map(row).collect::<String>());
    lab.ok("report run --out page.html");
    let page = lab.read("page.html");
    assert!(
        page.len() < 100_000 && page.contains("in 41001–41250, up to 777.0") && page.contains("step 41207 was skipped")
    );
    lab.run("report run --out nowhere/page.html").failed(2, &["cannot write nowhere/page.html"]);
}

#[test]
fn a_run_of_format_1_can_be_looked_at() {
    let lab = Lab::empty();
    lab.copy_in("dataset/tests/fixtures/format-1", "data");
    lab.copy_in("tests/cli/fixtures/run-format-1", "run");
    assert_eq!(lab.json("diff run run")["same_steps"], 2);
    assert_eq!(lab.json("replay run --step 2 --data data")["matches"], true);
    lab.ok("report run");
    assert!(lab.read("report.html").contains("loss_action"));
    lab.ok("train --from run --data data --run branch");
    assert!((lab.metrics("branch")[1]["train/loss"].as_f64().unwrap() - 3.55386).abs() < 1e-4);
}

#[test]
fn wrong_settings_for_the_sinks_are_refused_before_training() {
    let lab = Lab::new();
    lab.run(&train("run", "--prometheus localhost")).failed(2, &["`logging.prometheus`", "give a port"]);
    lab.run(&train("run", "--wandb-project team/robots")).failed(2, &["`wandb.project`", "none of /"]);
    let variables = [("WANDB_RUN_ID", "a;b"), ("WANDB_MODE", "disabled")];
    lab.start_with(&train("run", ""), &variables).finish().failed(2, &["WANDB_RUN_ID: `wandb.id`"]);
    lab.train("run", "--steps 1 --set logging.tensorboard=false");
    assert!(!lab.path("run/tensorboard").exists());
    lab.run("sync run").failed(2, &["names no W&B project", "--project"]);
}
