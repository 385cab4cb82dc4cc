//! `lockstep check`.

use crate::lab::Lab;

fn check(flags: &str) -> String {
    format!("check quick.toml --data data {flags}")
}

#[test]
fn a_sound_job_passes_and_nothing_is_left_behind() {
    let lab = Lab::new();
    let report = lab.ok(&check("--run runs/new --ranks 4")).stdout;
    let topics: Vec<_> = report.lines().map(|line| line.split_whitespace().nth(1).unwrap()).collect();
    assert_eq!(topics, ["config", "data", "run", "memory", "libraries"]);
    assert_eq!(lab.names(""), ["data", "quick.toml"]);

    lab.train("run", "--stop-at 5");
    for flags in ["", "--nodes 2 --gpus-per-node 4"] {
        assert!(lab.ok(&check(&format!("--run run {flags}"))).stdout.contains("resumes from step 5"));
    }
    assert_eq!(lab.status("run")["restarts"], 0);
}

#[test]
fn what_would_fail_is_named() {
    let lab = Lab::new();
    lab.train("run", "--stop-at 4");
    let cases = [
        ("--run new --set optimiser.lr=1", "did you mean `optimizer.lr`"),
        ("--run new --nodes 4", "cannot be split over 32 ranks"),
        ("--run new --set model.width=32", "does not fit the model"),
        ("--run run --set seed=1", "seed was 0"),
        ("--run /proc/new", "cannot write /proc/new"),
    ];
    for (flags, cause) in cases {
        lab.run(&check(flags)).failed(2, &[cause]);
    }
}

#[test]
fn the_memory_estimate_covers_weights_and_grows_with_the_micro_batch() {
    let lab = Lab::new();
    let estimate = |flags: &str| {
        let report = lab.ok(&format!("check fact_base --data data --run run --nodes 1 {flags}")).stdout;
        report.split_once("about ").unwrap().1.split(' ').next().unwrap().parse::<f64>().unwrap()
    };
    let weights_and_gradients = 2.0 * 4.0 * 208_641_216.0 / f64::from(1 << 30);
    assert!(estimate("") > weights_and_gradients);
    assert!(estimate("--set batch.micro=16") > estimate(""));
}
