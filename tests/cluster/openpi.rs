//! The real `openpi-client` plays held-out episodes to the server, and must get the actions that `eval` gives.

use std::collections::HashMap;

use crate::lab::Lab;
use crate::{peer, s3};

const PYTHON: &str = "TESTBED_ROBOT_PYTHON";
const TOKEN: (&str, &str) = ("LOCKSTEP_TOKEN", "a-token-for-the-tests");

/// Trains on `data`, and serves the export from the bucket. Returns the error of each way of sending frames.
fn errors(lab: &Lab, recording: &str, training: &str, serving: &str) -> HashMap<String, f64> {
    lab.train("run", &format!("--steps 60 --set optimizer.lr=0.01 --set optimizer.ema_decay=0.5 {training}"));
    lab.ok("eval run --actions actions.jsonl");
    lab.ok(&format!("export run --out {}", s3("policy")));
    let mut server = lab.start_with(&format!("serve {} --host 0.0.0.0 {serving}", s3("policy")), &[TOKEN]);
    server.wait_for("listening at ws://0.0.0.0:8000");
    let robot = lab.spawn(peer(PYTHON, "drive_server.py").args(["8000", recording, "actions.jsonl"]).envs([TOKEN]));
    let errors = serde_json::from_str(&robot.finish().exited(0).stdout).unwrap();
    assert!(!server.log().contains(TOKEN.1));
    eprintln!("{recording}: {errors:?}");
    errors
}

#[test]
#[ignore = "run tests/cluster/run"]
fn images_touch_and_instructions_give_the_actions_of_eval() {
    for encoder in ["pixels", "wan2.2:weights/wan"] {
        let lab = Lab::empty();
        lab.copy_in("tests/peers/lerobot/png", "arm");
        lab.copy_in("encoders/tests/encoders/fixtures", "weights");
        lab.spawn(peer(PYTHON, "add_touch.py").arg("arm")).finish().exited(0);
        lab.ok(&format!(
            "data import arm --out data --actions delta --encoder {encoder} --text-encoder umt5:weights/umt5"
        ));
        let errors = errors(&lab, "arm", "--set model.use_text=true", &format!("--encoder {encoder}"));
        assert!(errors["as recorded"] < 1e-4 && errors["channels first, as floats"] < 1e-4, "{errors:?}");
        // The VAE's weights are random, so its policy makes little of an image.
        let least = if encoder == "pixels" { 1e-3 } else { 10.0 * errors["as recorded"].max(1e-6) };
        assert!(errors["upside down"] > least, "{errors:?}");
        lockstep_store::Store::open(&s3("")).unwrap().delete_below("policy", |_| true).unwrap();
    }
}

#[test]
#[ignore = "run tests/cluster/run"]
fn real_data_of_a_humanoid_gives_the_actions_of_eval() {
    let real = std::env::var("LOCKSTEP_REAL_DATA").unwrap();
    let (lab, recording) = (Lab::empty(), format!("{real}/g1_inspire_v21"));
    lab.ok(&format!("data import {recording} --out data --skip-bad --holdout 1"));
    let errors = errors(&lab, &recording, "", "");
    // Import has ffmpeg shrink the video before it makes RGB of it, so single levels differ.
    assert!(errors["as recorded"] < 2e-3 && errors["padded to a square"] < 5e-3, "{errors:?}");
    assert!(errors["upside down"] > 10.0 * errors["as recorded"] && errors["chunks"] > 5.0, "{errors:?}");
}

#[test]
#[ignore = "run tests/cluster/run"]
fn the_stock_clients_drive_policies_that_were_trained_for_their_robots() {
    let droid = "--state-columns joint_position,gripper_position --cameras exterior_image_1_left,wrist_image_left";
    for (client, importing) in [("aloha_sim", ""), ("aloha_real", "--rate 25 --actions delta"), ("droid", droid)] {
        let lab = Lab::empty();
        let script =
            |arguments: [&str; 3]| lab.spawn(peer(PYTHON, "stock_clients.py").args(arguments)).finish().exited(0);
        script(["record", client, "recording"]);
        lab.ok(&format!("data import recording --out data {importing}"));
        lab.train("run", "--steps 6 --set optimizer.lr=0.01");
        lab.ok("export run --out policy");
        let mut server = lab.start("serve policy --port 0");
        server.wait_for("listening at ws://");
        script(["drive", client, server.log().split_once("listening at ").unwrap().1.lines().next().unwrap()]);
    }
}
