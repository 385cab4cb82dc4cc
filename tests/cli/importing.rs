//! `lockstep data import` and `inspect`, on recordings that the `lerobot` package wrote.

use rustix::process::Signal;

use crate::lab::{Lab, train, wait_until};

const ENCODERS: &str = "encoders/tests/encoders/fixtures";

/// It holds `arm`, whose images are inside its tables, and the encoders' tiny weights.
pub fn lab() -> Lab {
    let lab = Lab::empty();
    lab.copy_in("tests/peers/lerobot/png", "arm");
    lab.copy_in(ENCODERS, "weights");
    lab
}

fn fingerprint(lab: &Lab, data: &str) -> serde_json::Value {
    lab.json(&format!("data inspect {data}"))["fingerprint"].clone()
}

#[test]
fn the_mapping_is_printed_and_a_dry_run_writes_nothing() {
    let lab = lab();
    let mapping = ["LeRobot v3.0, 3 episodes at 30 fps", "head         observation.images.front", "action [3], delta"];
    let dry = lab.ok("data import arm --out data --dry-run --actions delta");
    assert!(mapping.iter().all(|line| dry.stdout.contains(line)) && lab.names("data").is_empty());
    lab.ok("data import arm --out data --actions delta").says_once(&mapping);
    for (flags, cause) in [
        ("--encoder dino", "use pixels, wan2.2:PATH or precomputed"),
        ("--encoder wan2.2:weights/umt5", "weights/umt5"),
        ("--text-encoder clip", "use umt5:PATH"),
        ("--for fact_base_text", "give --text-encoder umt5:PATH"),
        ("--parts 4", "--parts needs --part I"),
    ] {
        lab.run(&format!("data import arm --out other {flags}")).failed(2, &[cause]);
    }
}

#[test]
fn a_killed_import_goes_on_and_parts_come_from_the_scheduler() {
    let (lab, flags) = (lab(), "--encoder wan2.2:weights/wan --text-encoder umt5:weights/umt5");
    lab.ok(&format!("data import arm --out whole {flags}"));

    let line = format!("data import arm --out killed {flags}");
    let running = lab.start_with(&line, &[("RAYON_NUM_THREADS", "1")]);
    let has_receipt =
        |folder: &String| lab.names(&format!("killed/importing/{folder}")).iter().any(|name| name.ends_with(".json"));
    wait_until("a first episode", || lab.names("killed/importing").iter().any(has_receipt));
    running.signal(Signal::KILL);
    running.finish();
    lab.run("data inspect killed").failed(2, &["its import has not finished"]);
    lab.ok(&line).says_once(&["an earlier try had converted"]);
    assert_eq!(fingerprint(&lab, "killed"), fingerprint(&lab, "whole"));
    assert_eq!(lab.names("killed"), lab.names("whole"));

    // The same weights under Wan's own names.
    let line =
        "data import arm --out parts --parts 2 --encoder wan2.2:weights/original --text-encoder umt5:weights/original";
    assert!(
        lab.start_with(line, &[("SLURM_ARRAY_TASK_ID", "2")]).finish().exited(0).stdout.contains("this part is done")
    );
    lab.start_with(line, &[("JOB_COMPLETION_INDEX", "1")]).finish().exited(0);
    assert_eq!(fingerprint(&lab, "parts"), fingerprint(&lab, "whole"));

    let summary = lab.json("data inspect whole");
    assert!(summary["encoder"]["identity"].as_str().unwrap().starts_with("wan2.2-"));
    assert_eq!((&summary["text_encoder"]["width"], summary["tasks"].as_array().unwrap().len()), (&32.into(), 3));
    lab.ok("data import arm --out data");
    lab.run(&train("run", "--data whole")).failed(2, &["by pixels-1", "by wan2.2-", "the same --encoder"]);
}

#[test]
fn the_page_goes_to_a_file_or_to_standard_output() {
    let lab = Lab::new();
    lab.ok("data inspect data --html page.html");
    assert!(lab.read("page.html").contains("finger 9[5]"));
    for line in ["data inspect data --html", "data inspect --html data"] {
        assert_eq!(lab.ok(line).stdout.trim_end(), lab.read("page.html"));
    }
    lab.run("data inspect data --html nowhere/page.html").failed(2, &["cannot write nowhere/page.html"]);
}

#[test]
fn this_machines_fault_is_not_taken_for_the_recordings() {
    let lab = Lab::empty();
    lab.copy_in("tests/peers/lerobot/h264", "arm");
    let path = format!("{}:{}", lab.path("bin").display(), std::env::var("PATH").unwrap());
    for (words, code) in [
        ("av_interleaved_write_frame(): No space left on device", 1),
        ("Error while filtering: Cannot allocate memory", 1),
        ("Decoder (codec av1) not found for input stream #0:0", 1),
        ("error while loading shared libraries: libavdevice.so.59", 127),
    ] {
        lab.write("bin/ffmpeg", format!("#!/bin/sh\necho '{words}' >&2\nexit {code}\n"));
        lab.call("chmod +x bin/ffmpeg");
        lab.start_with("data import arm --out data --skip-bad", &[("PATH", &path)]).finish().failed(1, &[words]);
    }
}

/// Each script stands before the real ffmpeg, and fails in words that import has never heard.
#[test]
#[ignore = "needs ffmpeg"]
fn a_failing_ffmpeg_is_never_a_bad_episode() {
    let lab = Lab::empty();
    lab.copy_in("tests/peers/lerobot/h264", "arm");
    let usual = std::env::var("PATH").unwrap();
    let path = format!("{}:{usual}", lab.path("bin").display());
    let import = |out: &str, script: &str| {
        lab.write("bin/ffmpeg", format!("#!/bin/sh\n{script}\nPATH='{usual}' exec ffmpeg \"$@\"\n"));
        lab.call("chmod +x bin/ffmpeg");
        lab.start_with(&format!("data import arm --out {out} --skip-bad --holdout 1"), &[("PATH", &path)]).finish()
    };
    let failing_on = |words: &str| format!("case \"$*\" in *{words}*) echo 'not in this build' >&2; exit 1;; esac");
    // Only a held-out episode needs the first, and each one needs the others.
    for words in ["yuvj420p", "framecrc", "nostdin"] {
        import(words, &failing_on(words)).failed(1, &["not in this build", "4.2 or later"]);
    }
    import("silent", "exit 0").failed(1, &["fails on a good video too", "counts 0 of 4 frames"]);

    // As version 4.2 does.
    import("old", &failing_on("force_divisible_by"));
    lab.ok("data import arm --out new --holdout 1");
    assert_eq!(lab.read("old/manifests/00000001.json"), lab.read("new/manifests/00000001.json"));
}

#[test]
fn push_ts_replay_buffer_trains_its_presets() {
    let lab = Lab::empty();
    lab.copy_in("tests/peers/arrays/pusht.zip", "pusht.zip");
    lab.run("data import pusht.zip --out pixels").failed(2, &["--task 'what the robot does' --fps 10"]);
    let import = "data import pusht.zip --fps 10 --task Push --actions delta";
    lab.ok(&format!("{import} --out pixels")).says_once(&["Push-T's replay buffer, 3 episodes at 10 fps"]);
    lab.ok(&format!("{import} --out keypoints --cameras none"));
    for preset in ["pusht_quick", "pusht_keypoints", "pusht_fact", "pusht_pixels"] {
        let data = if preset == "pusht_pixels" { "pixels" } else { "keypoints" };
        let small = "--set steps=2 --set batch.global=2 --set batch.micro=2 --set optimizer.warmup_steps=1";
        lab.ok(&format!("train {preset} --data {data} --run {preset} {small}"));
    }
    lab.run("data import pusht.zip --for planner16 --fps 10 --dry-run").failed(2, &["takes no --fps"]);
}
