//! The Rust API and `eval --closed-loop`, on the simulated robot.

use lockstep_dataset::Simulator;
use lockstep_serving::Observation;
use serde_json::json;

use crate::exporting::{lab, load};

pub fn observe(robot: &Simulator) -> Observation {
    Observation { cameras: robot.cameras(), state: robot.state(), touch: robot.touch(), ..Observation::default() }
}

#[test]
fn a_refinement_redoes_only_what_is_left_and_needs_only_the_newest_touch() {
    let (lab, mut robot) = (lab(), Simulator::new(0, 0));
    let policy = load(&lab, "policy").unwrap();
    while robot.grips()[0].1 == 0.0 {
        robot.step(&robot.demonstration());
    }
    let mut reordered = observe(&robot);
    reordered.cameras.reverse();
    let [mut chunk, mut other] = [observe(&robot), reordered].map(|observation| policy.plan(&observation).unwrap());
    for row in [4, 12] {
        let (before, passed) = (chunk.actions().to_vec(), if row == 4 { 4 } else { 8 });
        (0..passed).for_each(|_| robot.step(&robot.demonstration()));
        let touch = robot.touch();
        assert!(policy.refine(&mut other, row, &touch[(17 - passed) * 60..]).is_err());
        policy.refine(&mut chunk, row, &touch).unwrap();
        policy.refine(&mut other, row, &touch[(16 - passed) * 60..]).unwrap();
        assert_eq!(chunk.actions(), other.actions());
        assert!((0..16).all(|at| (chunk.row(at) == &before[at * 62..][..62]) == (at < row)));
    }
    for row in [0, 8, 12, 13, 16] {
        assert!(policy.refine(&mut chunk, row, &robot.touch()).unwrap_err().to_string().contains("cannot refine"));
    }
    let mut numb = policy.plan_without_touch(&observe(&robot)).unwrap();
    assert!(policy.refine(&mut numb, 4, &robot.touch()).is_err());
}

#[test]
fn recoveries_add_four_samples_each_and_leave_whole_episodes_to_hold_out() {
    let lab = crate::lab::Lab::empty();
    lab.ok("data synth --out data --episodes 2 --recoveries 40");
    let summary = lab.json("data inspect data");
    assert_eq!(summary["held_out_ids"], serde_json::json!([41]));
    let held_out = lockstep_dataset::Dataset::open(lab.path("data").to_str().unwrap()).unwrap().held_out_frames()[0].1;
    assert!((100..200).contains(&held_out));
    let [frames, samples] = ["frames", "samples"].map(|key| summary[key].as_u64().unwrap() as usize);
    assert_eq!(frames - held_out - samples, 40 * 16);
    lab.ok("data verify data");
    lab.ok("data inspect data --html page.html");
    lab.train("run", "--steps 2");
}

#[test]
fn the_closed_loop_counts_outcomes_and_films_them_alike_from_a_run_and_its_export() {
    let lab = lab();
    let rates = lab.json("eval run --closed-loop --scenes 1");
    assert_eq!(lab.json("eval policy --closed-loop --scenes 1"), rates);
    let interval =
        |name: &str| (&rates[name]["success_rate"], (100.0 * rates[name]["interval"][1].as_f64().unwrap()) as u8);
    assert_eq!(["with_touch", "without_touch"].map(interval), [(&json!(0.0), 79); 2]);
    assert_eq!(rates["demonstrator"]["placed"], 1);
    assert_eq!(&std::fs::read(lab.path("closed-loop.mp4")).unwrap()[4..8], b"ftyp");
    lab.run("eval run --closed-loop --video nowhere/a.mp4").failed(2, &["nowhere/a.mp4"]);
    lab.run("eval policy --closed-loop --step 4").failed(2, &["has only step 12"]);
}
