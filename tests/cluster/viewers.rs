//! A run in the real TensorBoard, in Prometheus' parser and in Chromium.

use std::process::Command;

use rustix::process::{Signal, kill_process};
use serde_json::{Value, json};

use crate::lab::{ENDLESS, LOCKSTEP, Lab};
use crate::{AWKWARD, peer, poll};

const PYTHON: &str = "TESTBED_VIEWERS_PYTHON";

fn look(lab: &Lab, script: &str, argument: &str) -> Value {
    serde_json::from_str(&lab.spawn(peer(PYTHON, script).arg(argument)).finish().exited(0).stdout).unwrap()
}

#[test]
#[ignore = "run tests/cluster/run"]
fn tensorboard_follows_a_run_and_forgets_the_steps_that_were_taken_again() {
    let lab = Lab::new();
    lab.train("run", "--steps 1200 --stop-at 10 --set batch.global=1");
    let mut board = lab.spawn(peer(PYTHON, "read_tensorboard.py").args(["run/tensorboard", "10,1200"]));
    board.wait_for("has step 10");
    // Steps 9 and 10 are taken again, at another rate, while TensorBoard watches.
    std::fs::remove_dir_all(lab.path("run/checkpoints/step-00000010")).unwrap();
    let flags = "--set checkpoint.every=100 --video-steps 1200 --set optimizer.lr=0.001 --accept-changes";
    lab.train("run", &format!("--steps 1200 --set batch.global=1 {flags}"));
    assert_eq!(lab.names("run/tensorboard").len(), 3);

    let (metrics, shown) = (lab.metrics("run"), board.finish().exited(0).stdout);
    for reader in serde_json::from_str::<Vec<Value>>(shown.lines().last().unwrap()).unwrap() {
        for key in metrics[1199].as_object().unwrap().keys().filter(|key| *key != "step") {
            let point = |step: &Value, value: &Value| Some((step.as_u64()?, value.as_f64()? as f32));
            let expected: Vec<_> = metrics.iter().filter_map(|row| point(&row["step"], &row[key])).collect();
            let points: Vec<_> = reader[key].as_array().unwrap().iter().filter_map(|p| point(&p[0], &p[1])).collect();
            assert!(points == expected, "{key}: {:?}", &points[..points.len().min(12)]);
        }
    }
}

#[test]
#[ignore = "run tests/cluster/run"]
fn prometheus_reads_the_newest_step_and_the_restarts() {
    let lab = Lab::new();
    let line = format!("train quick.toml --data data {ENDLESS} --prometheus 9400 --run");
    let mut job = lab.spawn(Command::new(LOCKSTEP).args(line.split(' ')).arg(AWKWARD));
    job.wait_for_all(&["http://127.0.0.1:9400/metrics", "saved step 4"]);
    lab.run(&format!("{line} other")).failed(2, &["127.0.0.1:9400", "choose a free port"]);
    kill_process(job.ranks()[0], Signal::KILL).unwrap();
    let scrape = || look(&lab, "scrape.py", "http://127.0.0.1:9400/metrics");
    poll("the restart to be counted", || scrape()["lockstep_restarts_total"]["value"] == 1.0);
    let samples = scrape();
    job.wait_for_all(&["resuming from step", "saved step"]);
    job.stop();

    std::fs::rename(lab.path(AWKWARD), lab.path("run")).unwrap();
    let (step, loss) = (samples["lockstep_step"]["value"].as_f64().unwrap() as usize, &samples["lockstep_train_loss"]);
    lab.train("run", &format!("{ENDLESS} --stop-at {step}"));
    assert_eq!(loss["value"], lab.metrics("run")[step - 1]["train/loss"]);
    assert_eq!((&loss["type"], &loss["labels"]), (&json!("gauge"), &json!({"run": lab.path(AWKWARD)})));
    assert_eq!(samples["lockstep_restarts_total"]["type"], "counter");
}

#[test]
#[ignore = "run tests/cluster/run"]
fn the_report_overlays_runs_with_their_marks_and_videos_and_names_stay_text() {
    let (lab, name) = (Lab::new(), "<script>alert(1)<!--");
    lab.train(name, "--video-steps 6 --stop-at 8");
    lab.train(name, "--video-steps 6");
    lab.train(
        "other",
        "--stop-at 2 --set optimizer.skip_grad_norm=0.001 --set wandb.notes=</td><script>alert(2)</script>",
    );
    lab.ok(&format!("report {name} other --out page.html"));
    let page = look(&lab, "open_report.py", "page.html");

    let title = json!(format!("{name} · other"));
    assert_eq!([&page["title"], &page["heading"]], [&title, &title]);
    assert_eq!([&page["scripts"], &page["problems"], &page["overflows"]], [&json!(1), &json!([]), &json!(false)]);
    let (skips, restarts) = (["step 1 was skipped", "step 2 was skipped"], ["after step 8: stopped by --stop-at"]);
    assert_eq!(page["charts"]["train/loss"], json!({"points": [12, 2], "skips": skips, "restarts": restarts}));
    assert_eq!((&page["charts"]["eval/loss"]["points"], &page["videos"]), (&json!([2]), &json!([3.2, 3.2])));
    assert_eq!(page["differing"], json!(["eval.video_steps", "optimizer.skip_grad_norm", "wandb.notes"]));
    let reading = format!("{:.3} at step 2", lab.metrics("other")[1]["train/loss"].as_f64().unwrap());
    assert_eq!(page["reading"][1], reading);
    for text in ["of wall time", "worst samples", "(gradient norm", "<script>alert(2)</script>", "optimizer.lr = 0.002"]
    {
        assert!(page["text"].as_str().unwrap().contains(text), "{text}");
    }
}
