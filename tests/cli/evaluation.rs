//! Held-out errors and the monitoring video.

use std::process::Command;

use crate::lab::Lab;

const ERRORS: [&str; 4] = [
    "eval/openloop_cascade_mse",
    "eval/openloop_coarse_only_mse",
    "eval/openloop_coarse_to_zero_mse",
    "eval/future_state_mse",
];

#[test]
fn evaluation_comes_every_n_steps_and_at_the_end_and_changes_nothing() {
    let lab = Lab::new();
    lab.train("plain", "");
    lab.train("run", "--ranks 2 --video-steps 5");
    assert_eq!(lab.digest("run"), lab.digest("plain"));
    assert_eq!(lab.names("run/videos"), ["step-00000005.mp4", "step-00000010.mp4", "step-00000012.mp4"]);
    for (step, metrics) in (1..).zip(lab.metrics("run")) {
        assert_eq!(ERRORS.map(|key| metrics[key].is_f64()), [[5, 10, 12].contains(&step); 4], "{metrics}");
    }

    let entries = "stream=codec_name,pix_fmt,avg_frame_rate,nb_read_frames";
    let mut probe = Command::new("ffprobe");
    probe.args(["-v", "error", "-count_frames", "-of", "csv", "-show_entries", entries]);
    match probe.arg(lab.path("run/videos/step-00000012.mp4")).output() {
        Ok(output) => assert_eq!(String::from_utf8_lossy(&output.stdout).trim(), "stream,h264,yuv420p,20/1,64"),
        Err(error) => eprintln!("the video was not decoded, for want of ffprobe: {error}"),
    }
}

#[test]
fn a_video_that_cannot_be_stored_does_not_end_training() {
    let lab = Lab::new();
    lab.write("run/videos", "a file where the folder should be");
    lab.train("run", "--video-steps 6").says_once(&["no video for step 6", "no video for step 12", "finished"]);
    assert!(lab.metrics("run")[11][ERRORS[0]].is_f64());
}

#[test]
fn a_run_needs_no_held_out_episode() {
    let lab = Lab::empty();
    lab.ok("data synth --out data --episodes 1 --holdout 0 --stride 8");
    lab.train("run", "--steps 2 --video-steps 1");
    assert!(!lab.path("run/videos").exists());
    lab.run("eval run").failed(2, &["holds out no episodes"]);
}

#[test]
fn training_lowers_the_held_out_error_and_only_the_cascade_feels_touch() {
    let lab = Lab::new();
    // A stage that is narrower than a row of actions cannot take the noise out of it.
    let wide = "--set model.dim=96 --set model.force_dim=96 --set model.blocks=1";
    lab.train("run", &format!("--steps 60 --set checkpoint.every=20 --set optimizer.lr=0.005 {wide}"));
    let [early, late, shuffled] =
        ["--step 20", "", "--shuffle-touch"].map(|flag| lab.json(&format!("eval run {flag}")));
    assert_eq!((&early["step"], &late["step"]), (&20.into(), &60.into()));
    for key in ERRORS {
        assert!(late[key].as_f64().unwrap() < early[key].as_f64().unwrap(), "{key} went from {early} to {late}");
        assert_eq!(late[key] != shuffled[key], key == ERRORS[0], "{key}");
    }
    lab.run("eval run --step 21").failed(2, &["no checkpoint of step 21"]);
}
