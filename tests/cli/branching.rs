//! `train --from`, and `diff` between the runs that it makes.

use std::fs;

use serde_json::json;

use crate::lab::{Lab, train};

#[test]
fn a_branch_that_changes_nothing_goes_on_as_its_parent_and_then_needs_it_no_more() {
    let lab = Lab::new();
    lab.train("parent", "--set optimizer.ema_decay=0.9");
    let (metrics, digest, scores) = (lab.metrics("parent"), lab.digest("parent"), lab.json("eval parent"));
    let line = "train --from parent@4 --run branch --ranks 3";
    lab.ok(&format!("{line} --stop-at 6")).says_once(&["copying step 4", "resuming from step 4"]);
    let diff = lab.json("diff parent branch");
    assert_eq!(
        [&diff["config"], &diff["same_steps"], &diff["first_different_step"]],
        [&json!({}), &json!(2), &json!(null)]
    );

    fs::remove_dir_all(lab.path("parent")).unwrap();
    lab.ok(line).says_once(&["resuming from step 6"]);
    assert_eq!((lab.metrics("branch"), lab.digest("branch")), (metrics[4..].into(), digest));
    assert_eq!(lab.json("eval branch"), scores);
    let origin = &lab.status("branch")["origin"];
    assert_eq!(
        [&origin["run"], &origin["step"], &origin["changes"]],
        [&json!(lab.path("parent")), &json!(4), &json!([])]
    );
    lab.run("replay branch --step 5").failed(2, &["keeps no checkpoint before step 5"]);
    lab.run("replay branch --step 4").failed(2, &["began after step 4"]);
}

#[test]
fn a_branch_tries_another_setting_and_diff_finds_where_the_curves_part() {
    let lab = Lab::new();
    lab.train("parent", "--set checkpoint.keep_last=5");
    lab.train("branch", "--from parent@4 --set optimizer.weight_decay=0.5 --set checkpoint.keep_last=1");
    let changes = json!(["optimizer.weight_decay was 0.01 and is now 0.5"]);
    assert_eq!(lab.status("branch")["origin"]["changes"], changes);

    // Step 5 is the first with the new decay, which shows in the loss of step 6.
    let diff = lab.json("diff parent branch");
    assert_eq!(diff["config"], json!({"checkpoint.keep_last": [5, 1], "optimizer.weight_decay": [0.01, 0.5]}));
    assert_eq!([&diff["data"], &diff["program"], &diff["first_different_step"]], [&json!({}), &json!({}), &json!(6)]);
    let losses = [&lab.metrics("parent")[5], &lab.metrics("branch")[1]].map(|row| row["train/loss"].clone());
    assert_eq!(diff["metrics"]["train/loss"], json!(losses));
    assert!(lab.ok("diff parent branch").stdout.contains("they part at step 6"));
    let replay = lab.json("replay branch --step 7");
    assert_eq!((&replay["from_step"], &replay["exact"]), (&json!(4), &json!(true)));
}

#[test]
fn a_finished_run_trains_on_with_other_data() {
    let lab = Lab::new();
    lab.ok("data synth --out more --episodes 2 --stride 8 --seed 1");
    lab.train("parent", "--steps 4");
    lab.run("train --from parent --run branch").failed(2, &["the schedule ends at 4", "--steps"]);
    let line = "train --from parent --run branch --data more --steps 8";
    lab.ok(&format!("{line} --stop-at 4"));
    lab.ok(line);
    assert_eq!((lab.status("branch")["state"].as_str(), lab.metrics("branch").len()), (Some("finished"), 4));
    let diff = lab.json("diff parent branch");
    assert_eq!((&diff["same_steps"], &diff["data"]["dataset 1 url"][1]), (&json!(0), &json!(lab.path("more"))));
}

#[test]
fn a_wrong_branch_point_is_refused() {
    let lab = Lab::new();
    lab.train("parent", "--stop-at 8");
    for (flags, cause) in [
        ("--from parent@5", "no checkpoint of step 5; it has those of 8, 4"),
        ("--from parent@best", "no best checkpoint"),
        ("--from nowhere@4", "there is no run at"),
        ("--from parent@4 --set model.dim=64", "are of another model"),
    ] {
        lab.run(&train("branch", flags)).failed(2, &[cause]);
        assert!(!lab.path("branch").exists());
    }
    lab.run(&train("parent", "--from parent@4")).failed(2, &["has already begun", "new --run"]);
    lab.train("branch", "--from parent@4 --stop-at 5");
    lab.run(&train("branch", "--from parent@8")).failed(2, &["has already begun, and not from parent@8"]);
    lab.corrupt(&lab.find("parent/checkpoints/step-00000008", "adam_m"));
    lab.run(&train("other", "--from parent")).failed(2, &["fails its checksum", "another checkpoint"]);
    lab.train("other", "--from parent@4 --stop-at 5");
    lab.assert_same("other", "branch");
}
