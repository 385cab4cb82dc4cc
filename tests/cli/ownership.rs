//! A run deletes and replaces only its own files, has one writer, and never starts again over what is left of it.

use std::fs;

use crate::exporting::read_json;
use crate::lab::{ENDLESS, Lab, train, wait_until};
use crate::robots::write_arm;

/// Each is near a name that lockstep writes.
pub const THEIRS: [&str; 14] = [
    "attempts/7.json",
    "best/step-00000004/notes.txt",
    "cameras/episode-1.mp4",
    "cameras/episode-2/wrist.mp4",
    "checkpoints/step-00000004/plot.png",
    "checkpoints/step-2/manifest.json",
    "checkpoints/step-00000001/model.safetensors",
    "importing/notes.txt",
    "init/step-00000000/notes.txt",
    "logs/mine.log",
    "metrics/mine-1.jsonl",
    "rendezvous/notes.txt",
    "shards/episode-1.tar",
    "videos/step-4.mp4",
];
pub const ONLY_COPY: &str = "the only copy\n";

pub fn plant(lab: &Lab, folder: &str) {
    THEIRS.iter().for_each(|name| lab.write(&format!("{folder}/{name}"), ONLY_COPY));
}

#[track_caller]
pub fn assert_untouched(lab: &Lab, folder: &str) {
    THEIRS.iter().for_each(|name| assert_eq!(lab.read(&format!("{folder}/{name}")), ONLY_COPY, "{folder}/{name}"));
}

#[test]
fn other_files_in_a_datasets_or_a_runs_folder_stay_and_are_not_read() {
    let lab = Lab::empty();
    ["data", "run", "tuned"].iter().for_each(|folder| plant(&lab, folder));
    write_arm(&lab, "arm", [3, 3], 3);
    lab.ok("data import arm --out data --holdout 1");
    lab.train("run", "--set eval.every=2 --set checkpoint.every=1 --set checkpoint.keep_last=2");
    lab.train("tuned", "--init run --steps 2");
    lab.ok("prune run");
    ["data", "run", "tuned"].iter().for_each(|folder| assert_untouched(&lab, folder));
    assert_eq!((lab.metrics("run").len(), &lab.status("run")["restarts"]), (12, &0.into()));
    assert!(!lab.ok("logs run").stdout.contains(ONLY_COPY));

    lab.write("other/videos/step-00000012.mp4", ONLY_COPY);
    lab.run(&train("other", "")).failed(2, &["step-00000012.mp4 is there already"]);
}

#[test]
fn a_single_file_is_replaced_only_if_the_same_command_made_it() {
    let lab = Lab::new();
    lab.train("run", "--steps 1");
    for line in [
        "report run --out",
        "data inspect data --html",
        "eval run --actions",
        "eval run --closed-loop --scenes 1 --video",
    ] {
        lab.write("file", ONLY_COPY);
        lab.run(&format!("{line} file")).failed(2, &["file is there already"]);
        assert_eq!(lab.read("file"), ONLY_COPY);
        fs::remove_file(lab.path("file")).unwrap();
        (0..2).for_each(|_| drop(lab.ok(&format!("{line} file"))));
    }
}

#[test]
fn a_job_whose_run_is_deleted_moved_or_replaced_stops_and_leaves_the_place_alone() {
    let lab = Lab::new();
    lab.train("finished", "--set optimizer.lr=0.001");
    for (is_replaced, change) in [(false, "rm -r"), (false, "mv -t away"), (true, "rm -r")] {
        fs::create_dir_all(lab.path("away")).unwrap();
        let mut job = lab.start(&train("run", &format!("{ENDLESS} --set checkpoint.every=0")));
        job.wait_for("samples/s");
        job.signal(rustix::process::Signal::STOP);
        lab.call(&format!("{change} run"));
        if is_replaced {
            lab.call("cp -r finished run");
        }
        job.signal(rustix::process::Signal::CONT);
        job.finish().failed(1, &["was deleted, moved or replaced"]);
        assert_eq!(lab.path("run").exists(), is_replaced);
    }
    lab.call("diff -r finished run");
}

#[test]
fn a_job_whose_run_is_overwritten_by_a_backup_of_itself_stops() {
    let lab = Lab::new();
    let mut job = lab.start(&train("run", &format!("{ENDLESS} --set checkpoint.every=0")));
    job.wait_for("samples/s");
    let attempt = "run/attempts/000001.json";
    let backup = lab.read(attempt);
    wait_until("a heartbeat", || lab.read(attempt) != backup);
    lab.write(attempt, backup);
    job.finish().failed(1, &["was deleted, moved or replaced"]);
}

#[test]
fn a_run_that_has_lost_its_checkpoints_does_not_start_again() {
    let lab = Lab::new();
    lab.train("run", "--set eval.every=4");
    let best = lab.names("run/best");
    lab.call("rm -r run/checkpoints");
    lab.run(&train("run", "--set eval.every=4 --stop-at 4")).failed(2, &["has lost its checkpoints", "run@best"]);
    assert_eq!(lab.names("run/best"), best);
    lab.ok("train --from run@best --run again --steps 13");

    lab.call("rm -r run/best");
    lab.run(&train("run", "")).failed(2, &["has lost its checkpoints"]);
    assert_eq!(lab.metrics("run").len(), 12);
}

#[test]
fn another_runs_checkpoint_is_neither_used_nor_deleted() {
    let lab = Lab::new();
    lab.train("other", "--set eval.every=12 --set seed=1");
    lab.train("run", "--stop-at 4");
    lab.call("cp -r other/best run/");
    lab.run("export run --step best --out policy").failed(2, &["belongs to another run"]);
    lab.call("rm -r run/best");
    lab.call("cp -r other/checkpoints/step-00000008 run/checkpoints/");
    for line in [&*train("run", ""), "export run --out policy", "prune run"] {
        lab.run(line).failed(2, &["step-00000008 belongs to another run"]);
    }
}

#[test]
fn a_copy_is_told_from_a_run_that_has_moved() {
    let lab = Lab::new();
    lab.train("run", "--stop-at 4");
    lab.call("cp -r run copy");
    lab.ok("train --run copy").says_once(&["this is a copy of"]);
    lab.call("mv run moved");
    lab.ok("train --run moved --stop-at 8");
    lab.call("ln -s moved link");
    lab.ok("train --run link");
    assert!(read_json(&lab, "moved/config.json")["copied"].is_null());
    lab.assert_same("moved", "copy");
}

#[test]
fn pruning_keeps_what_resumes_and_the_best_and_checks_them_first() {
    let lab = Lab::new();
    let flags =
        "--set checkpoint.every=1 --set checkpoint.keep_last=9 --set checkpoint.keep_every=4 --set eval.every=3";
    lab.train("whole", flags);
    lab.train("run", &format!("{flags} --stop-at 7"));
    lab.corrupt(&lab.find("run/checkpoints/step-00000007", "adam_v"));
    lab.ok("prune run --dry-run");
    assert_eq!(lab.names("run/checkpoints").len(), 7);
    lab.ok("prune run").says_once(&["damaged checkpoint of step 7"]);
    assert_eq!(lab.names("run/checkpoints"), ["step-00000004", "step-00000006"]);
    lab.ok("prune run --all");
    assert_eq!((lab.names("run/checkpoints").len(), lab.names("run/best").len()), (1, 1));
    lab.ok("train --run run");
    lab.assert_same("whole", "run");

    let mut job = lab.start(&train("live", ENDLESS));
    job.wait_for("saved step");
    lab.run("prune live").failed(2, &["is being written by a job"]);
    job.stop();
}

#[test]
fn a_run_knows_its_config_its_data_and_its_epochs() {
    let lab = Lab::new();
    lab.run("train --run run").failed(2, &["there is no run at", "give CONFIG and --data"]);
    let flags = "--set optimizer.lr=0.003 --set model.use_force=false --set eval.every=6";
    lab.train("whole", flags);
    lab.train("run", &format!("{flags} --stop-at 5"));
    lab.ok("train --run run --ranks 2");
    lab.assert_same("whole", "run");

    let config = lab.ok("config run").stdout;
    assert!(
        config.contains("use_force = false") && !config.contains("latent") && !config.contains("use_text"),
        "{config}"
    );
    lab.write("printed.toml", config);
    lab.ok("train printed.toml --data data --run printed");
    lab.assert_same("whole", "printed");
    for preset in ["fact_base_text", "planner_tiny", "controller_tiny", "mlp_tiny"] {
        lab.write("preset.toml", lab.ok(&format!("config {preset}")).stdout);
        let resolved = |name: &str| {
            lockstep_trainer::config_source::ConfigSource::read(crate::FAMILIES, name, &[]).unwrap().resolve().unwrap()
        };
        assert_eq!(resolved(lab.path("preset.toml").to_str().unwrap()), resolved(preset));
    }

    let samples = lab.json("data inspect data")["samples"].as_f64().unwrap();
    assert_eq!(lab.status("run")["epochs"], 12.0 * 8.0 / samples);
    let table = lab.ok("metrics run --csv").stdout;
    let rows = Vec::from_iter(table.lines().map(|line| Vec::from_iter(line.split(','))));
    let column = rows[0].iter().position(|key| *key == "eval/loss").unwrap();
    assert_eq!((rows.len(), rows[5][0], rows[5][column]), (13, "5", ""));
    assert_eq!(rows[6][column], lab.metrics("run")[5]["eval/loss"].to_string());
}
