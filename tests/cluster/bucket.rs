//! Datasets and runs in MinIO.

use crate::lab::Lab;
use crate::{s3, synth};

#[test]
#[ignore = "run tests/cluster/run"]
fn thirty_two_ranks_on_s3_survive_a_kill_and_match_one_rank_on_disk() {
    let lab = Lab::new();
    let (data, run, flags) = (synth(&lab), s3("run"), "--steps 100000 --set batch.global=32 --video-steps 4");
    lab.ok(&format!("data verify {data}"));
    let mut job = lab.start(&format!("train quick.toml --data {data} --run {run} {flags} --ranks 32"));
    job.wait_for("saved step 4");
    let ranks = job.ranks();
    assert_eq!(ranks.len(), 32);
    job.kill(&ranks);

    let status = lab.status(&run);
    assert_eq!(status["state"], "dead");
    let flags = format!("{flags} --stop-at {}", status["step"].as_u64().unwrap().next_multiple_of(4) + 4);
    let resumed = lab.ok(&format!("train quick.toml --data {data} --run {run} {flags} --ranks 5"));
    assert!(resumed.says_once(&["resuming from step"]).stderr.contains(&format!("video: {run}/videos/")));
    lab.train("local", &flags);
    lab.assert_same("local", &run);
    assert_eq!(lab.json(&format!("eval {run}")), lab.json("eval local"));
}

#[test]
#[ignore = "run tests/cluster/run"]
fn a_wrong_bucket_or_key_is_named_once() {
    let lab = Lab::new();
    let (data, run) = (synth(&lab), s3("run"));
    let train = |data: &str, run: &str| format!("train quick.toml --data {data} --run {run} --ranks 4");
    lab.run(&train("s3://no-such-bucket/data", &run)).failed(2, &["no-such-bucket", "does not exist"]);
    lab.run(&train(&data, "s3://no-such-bucket/run")).failed(2, &["no-such-bucket", "does not exist"]);
    lab.run(&train(&s3("nothing"), &run)).failed(2, &["no dataset"]);

    let refused = lab.start_with(&train(&data, &run), &[("AWS_SECRET_ACCESS_KEY", "not-the-secret")]).finish();
    assert!(!refused.stderr.contains("not-the-secret"));
    refused.failed(2, &["denied"]);
}

#[test]
#[ignore = "run tests/cluster/run"]
fn one_job_writes_a_run_in_a_bucket() {
    let lab = Lab::new();
    let line = format!("train quick.toml --data data --run {} --steps 100000", s3("run"));
    let mut first = lab.start(&line);
    first.wait_for("samples/s");
    lab.run(&line).failed(2, &["is being written by another job"]);
}
