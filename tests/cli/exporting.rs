//! `lockstep export`, and what loading makes of a folder that has changed.

use std::fs;

use lockstep_serving::{Options, Policy};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::lab::Lab;
use crate::robots::write_arm;

const FILES: [&str; 8] = [
    "README.md",
    "checks.safetensors",
    "config.json",
    "episodes.json",
    "export.json",
    "model.safetensors",
    "robot.json",
    "statistics.json",
];

/// It also holds `run`, and its export `policy`.
pub fn lab() -> Lab {
    let lab = Lab::new();
    lab.train("run", "--set optimizer.lr=0.01");
    lab.ok("export run --out policy");
    lab
}

pub fn read_json(lab: &Lab, name: &str) -> Value {
    serde_json::from_str(&lab.read(name)).unwrap()
}

pub fn load(lab: &Lab, name: &str) -> lockstep_serving::Result<Policy> {
    Policy::load(lab.path(name).to_str().unwrap(), Options::default())
}

fn copy(lab: &Lab) {
    lab.call("rm -rf copy");
    lab.call("cp -r policy copy");
}

#[test]
fn an_export_needs_neither_the_dataset_nor_the_run_and_is_the_same_each_time() {
    let lab = lab();
    fs::remove_dir_all(lab.path("data")).unwrap();
    assert!(lab.ok("export run --out again").stdout.starts_with("step 12 is in /"));
    assert_eq!(lab.names("again"), FILES);
    lab.call("diff -r policy again");
    assert_eq!(read_json(&lab, "policy/config.json")["source"]["weights_digest"], lab.digest("run"));
    let card = lab.read("policy/README.md");
    for fact in ["\"left_wrist\" as the left wrist view", "rows 4, 8, 12", "\"right_hand_21\"", "step 12"] {
        assert!(card.contains(fact), "{fact} is not in\n{card}");
    }

    lab.ok("export run --out earlier --step 8");
    assert_ne!(read_json(&lab, "earlier/export.json"), read_json(&lab, "policy/export.json"));
    lab.run("export run --out policy").failed(2, &["policy is not empty"]);
    lab.run("export run --out run").failed(2, &["run is not empty"]);
    lab.run("serve run --port 0").failed(2, &["there is no export", "lockstep export"]);
    lab.write("again/export.json", "");
    lab.run("serve again --port 0").failed(2, &["was cut short"]);
    lab.ok("export run --out again");
    fs::remove_dir_all(lab.path("run")).unwrap();
    assert_eq!(load(&lab, "again").unwrap().refine_at(), [4, 8, 12]);
}

#[test]
fn a_changed_or_missing_file_is_named_and_other_line_endings_are_no_change() {
    let lab = lab();
    for file in &FILES[1..] {
        copy(&lab);
        lab.corrupt(&format!("copy/{file}"));
        lab.run("serve copy --port 0").failed(2, &[file, "copy the whole export again"]);
        fs::remove_file(lab.path(&format!("copy/{file}"))).unwrap();
        lab.run("serve copy --port 0").failed(2, &[if *file == "export.json" { "no export" } else { file }]);
    }
    copy(&lab);
    for file in FILES.iter().filter(|file| file.ends_with(".json")) {
        lab.write(&format!("copy/{file}"), lab.read(&format!("policy/{file}")).replace('\n', "\r\n\t"));
    }
    lab.write("copy/README.md", "My own card.");
    load(&lab, "copy").unwrap();
    lab.write("copy/export.json", r#"{"format": 3}"#);
    lab.run("serve copy --port 0").failed(2, &["export format 3", "upgrade lockstep"]);
}

/// With its checksum mended, a changed file stands for a program that reads it otherwise.
#[test]
fn the_recorded_outputs_show_which_stage_has_changed() {
    let lab = lab();
    let swap_wrists = |robot: &mut Value| {
        (robot["cameras"][1]["view"], robot["cameras"][2]["view"]) = (json!("right_wrist"), json!("left_wrist"));
    };
    let widen = |part: &'static str| {
        move |statistics: &mut Value| {
            statistics[part]["q99"][1] = json!(statistics[part]["q99"][1].as_f64().unwrap() + 0.5);
        }
    };
    type Change<'a> = (&'a str, &'a dyn Fn(&mut Value), &'a str);
    let changes: [Change; 5] = [
        ("robot.json", &swap_wrists, "the cameras' frames"),
        ("statistics.json", &widen("state"), "the state is normalised"),
        ("statistics.json", &widen("touch"), "touch is normalised"),
        ("config.json", &|config| config["model"]["tau_split"] = json!(0.5), "the network computes"),
        ("statistics.json", &widen("action"), "into the robot's units"),
    ];
    for (file, change, stage) in changes {
        copy(&lab);
        let (mut content, mut manifest) =
            (read_json(&lab, &format!("copy/{file}")), read_json(&lab, "copy/export.json"));
        change(&mut content);
        lab.write(&format!("copy/{file}"), content.to_string());
        lab.run("serve copy --port 0").failed(2, &[file, "checksum"]);
        manifest["sha256"][file] = format!("{:x}", Sha256::digest(content.to_string())).into();
        lab.write("copy/export.json", manifest.to_string());
        lab.run("serve copy --port 0").failed(2, &["checks.safetensors", stage]);
    }
}

#[test]
fn a_run_of_two_robots_is_exported_for_one_and_with_its_moving_average() {
    let lab = Lab::new();
    write_arm(&lab, "arm", [7, 5], 2);
    lab.ok("data import arm --out other");
    lab.train("run", "--data other --steps 4 --set optimizer.ema_decay=0.9");
    for flags in ["", "--dataset 0", "--dataset 3"] {
        lab.run(&format!("export run --out policy {flags}")).failed(2, &["--dataset one of 1 (synthetic), 2 ("]);
    }
    assert!(lab.ok("export run --out policy --dataset 2").stdout.contains("(EMA)"));
    lab.ok("export run --out raw --dataset 2 --raw-weights");
    let weights = |name| fs::read(lab.path(&format!("{name}/model.safetensors"))).unwrap();
    assert!(weights("policy") != weights("raw"));
    let policy = load(&lab, "policy").unwrap();
    assert_eq!((policy.robot().action_names.len(), policy.touch_frames()), (5, 0));
    lab.run("eval policy --closed-loop").failed(2, &["for another robot", "data synth"]);
}

#[test]
fn a_policy_is_served_only_with_the_encoders_that_it_was_trained_with() {
    let lab = crate::importing::lab();
    lab.ok("data import arm --out data --encoder wan2.2:weights/wan --text-encoder umt5:weights/umt5");
    lab.train("run", "--steps 2 --set model.use_text=true");
    lab.ok("export run --out policy");
    assert_eq!(read_json(&lab, "policy/instructions.json"), lab.json("data inspect data")["tasks"]);
    lab.run("serve policy --port 0").failed(2, &["latents of wan2.2-", "--encoder wan2.2:PATH"]);
    let line = "serve policy --port 0 --encoder wan2.2:weights/original --prompt Dance.";
    lab.run(line).failed(2, &["lacks the instruction \"Dance.\"", "--text-encoder"]);
    lab.start(&format!("{line} --text-encoder umt5:weights/umt5")).wait_for("listening");

    lab.ok("data import arm --out plain");
    lab.ok("train quick.toml --data plain --run plain-run --steps 2");
    lab.ok("export plain-run --out pixels");
    lab.run("serve pixels --port 0 --encoder wan2.2:weights/wan").failed(2, &["trained with pixels-1", "the same one"]);
}
