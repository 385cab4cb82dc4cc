//! `lockstep eval --closed-loop` on the generated task, through the code that the server runs. A planner and its
//! controller drive together. Either alone gets a faultless partner, which shows whose fault a failure is.

use std::fmt;

use lockstep_dataset::{Outcome, Progress};
use lockstep_policy::export::About;
use lockstep_policy::success::Rate;
use lockstep_store::{Result, require};
use serde::Serialize;

use crate::agent::{Agent, Attempt};
use crate::encoders::{Encoders, Folders};
use crate::loaded::Loaded;
use crate::log::Ending;
use crate::metrics::median;
use crate::nodes::{COLUMNS, Subgoal, distance};
use crate::place_in_order::PlaceInOrder;
use crate::planner::scores::HIT;

/// A success rate, and where the failures come from.
#[derive(Serialize)]
pub struct Rollouts {
    scenes: u64,
    driver: Driver,
    #[serde(flatten)]
    rate: Rate,
    /// The failures in which the hand never held the cube.
    never_gripped: usize,
    /// The failures in which the planner named a wrong step, or a point over 8 px from the true one.
    wrong_subgoal: usize,
    /// From the cubes that were let go to their targets.
    median_drop_error_px: Option<f64>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Driver {
    Both,
    Planner,
    Controller,
}

/// How one scene went.
struct EpisodeResult {
    outcome: Outcome,
    has_gripped: bool,
    had_wrong_subgoal: bool,
    drop_error: Option<f32>,
}

/// Plays this many scenes of `seed`. Progress is counted in scenes.
pub fn roll_out(agent: &Agent, scenes: u64, seed: u64, progress: Progress) -> Result<Rollouts> {
    agent.about().into_iter().try_for_each(check_robot)?;
    play_all(Driver::Both, scenes, seed, progress, |scene| {
        let attempt = agent.begin(&scene.instruction(), scene.video().len())?;
        play(scene, attempt, |attempt, scene| agent.act(attempt, &scene.state()))
    })
}

/// Like [`roll_out`], for a planner with a scripted controller, or for a controller with the true subgoals.
pub fn roll_out_alone(
    mut loaded: Loaded,
    folders: &Folders,
    scenes: u64,
    seed: u64,
    progress: Progress,
) -> Result<Rollouts> {
    check_robot(&loaded.about)?;
    let encoders = Encoders::like(&loaded.about.units, std::mem::take(&mut loaded.instructions), folders)?;
    if loaded.is_planner() {
        let planner = loaded.planner()?;
        return play_all(Driver::Planner, scenes, seed, progress, |scene| {
            let attempt = Attempt::new(&encoders, &scene.instruction(), scene.video().len(), None)?;
            play(scene, attempt, |attempt, scene| Ok(scene.scripted(&attempt.plan(&planner, &loaded.weights)?.subgoal)))
        });
    }
    let controller = loaded.controller()?;
    play_all(Driver::Controller, scenes, seed, progress, |scene| {
        // A controller has no memory, so it need not watch the video.
        let attempt = Attempt::new(&encoders, &scene.instruction(), 0, None)?;
        play(scene, attempt, |attempt, scene| {
            attempt.control(&controller, &loaded, &encoders, Subgoal::parse(&scene.subgoal())?, &scene.state())
        })
    })
}

fn check_robot(about: &About) -> Result<()> {
    require!(
        about.units.robot == PlaceInOrder::robot(),
        "the simulator has only the task of `data synth --for planner16`; for RoboMME's own, use `lockstep serve`"
    );
    Ok(())
}

fn play_all(
    driver: Driver,
    scenes: u64,
    seed: u64,
    progress: Progress,
    play: impl Fn(PlaceInOrder) -> Result<EpisodeResult>,
) -> Result<Rollouts> {
    let play = |scene| {
        progress(scene, scenes);
        play(PlaceInOrder::new(seed, scene))
    };
    let all = (0..scenes).map(play).collect::<Result<Vec<_>>>()?;
    let failures = all.iter().filter(|played| played.outcome != Outcome::Placed);
    let drop_errors = Vec::from_iter(all.iter().filter_map(|played| played.drop_error));
    Ok(Rollouts {
        scenes,
        driver,
        rate: Rate::of(&Vec::from_iter(all.iter().map(|played| played.outcome))),
        never_gripped: failures.clone().filter(|played| !played.has_gripped).count(),
        wrong_subgoal: failures.filter(|played| played.had_wrong_subgoal).count(),
        median_drop_error_px: (!drop_errors.is_empty()).then(|| median(drop_errors)),
    })
}

/// As RoboMME's client does, it runs each chunk to its end.
fn play(
    mut scene: PlaceInOrder,
    mut attempt: Attempt,
    act: impl Fn(&mut Attempt, &PlaceInOrder) -> Result<Vec<f32>>,
) -> Result<EpisodeResult> {
    let mut actions = Vec::new();
    let mut had_wrong_subgoal = false;
    scene.video().take(attempt.demo_frames).try_for_each(|images| attempt.watch(images, None))?;
    loop {
        let label = Subgoal::parse(&scene.subgoal())?;
        attempt.watch(scene.images(), Some(label.clone()))?;
        if let Some(outcome) = scene.outcome() {
            attempt.end(match outcome {
                Outcome::Placed => Ending::Success,
                Outcome::Dropped => Ending::Fail,
                Outcome::OutOfTime => Ending::Timeout,
            });
            let drop_error = (outcome != Outcome::OutOfTime).then(|| scene.cube_to_target());
            return Ok(EpisodeResult { outcome, has_gripped: scene.has_gripped(), had_wrong_subgoal, drop_error });
        }
        if actions.is_empty() {
            actions = act(&mut attempt, &scene)?;
            had_wrong_subgoal |= attempt.prediction.as_ref().is_some_and(|said| !is_right(&said.subgoal, &label));
        }
        scene.step(actions.drain(..COLUMNS).as_slice());
    }
}

fn is_right(said: &Subgoal, label: &Subgoal) -> bool {
    said.is_same_step(label) && said.point.zip(label.point).is_some_and(|(said, label)| distance(said, label) < HIT)
}

impl fmt::Display for Rollouts {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Rollouts { scenes, never_gripped, wrong_subgoal, .. } = self;
        let Rate { success_rate, interval, dropped, out_of_time, .. } = self.rate;
        let [success, low, high] = [success_rate, interval[0], interval[1]].map(|share| 100.0 * share);
        match self.driver {
            Driver::Both => {}
            Driver::Planner => writeln!(f, "the planner alone, with a scripted controller")?,
            Driver::Controller => writeln!(f, "the controller alone, with the true subgoals")?,
        }
        writeln!(f, "{success:.1} % of {scenes} unseen scenes succeed (95 % interval: {low:.1} to {high:.1} %)")?;
        writeln!(f, "{dropped} end with the cube in a wrong place, and {out_of_time} run out of time")?;
        write!(f, "of the failures, {never_gripped} never grip the cube")?;
        if self.driver != Driver::Controller {
            write!(f, ", and {wrong_subgoal} have had a wrong subgoal from the planner")?;
        }
        let error = self.median_drop_error_px;
        error.iter().try_for_each(|error| write!(f, "\nthe median cube is let go {error:.1} px from its target"))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;
    use std::sync::Arc;

    use lockstep_dataset::TextEncoder;

    use super::*;
    use crate::encoders::InstructionTokens;
    use crate::nodes::{Pixels, Words};

    /// Three scenes with the scripted controller, whose subgoals of this kind are off by `error` pixels.
    fn scripted(kind: usize, error: f32) -> Rollouts {
        let words = InstructionTokens::new(Some(&Words::default().encoding()), BTreeMap::new(), &Folders::default());
        let encoders = Encoders { vision: Arc::new(Pixels), instructions: words.unwrap() };
        let act = |_: &mut Attempt, scene: &PlaceInOrder| {
            let mut subgoal = Subgoal::parse(&scene.subgoal())?;
            let error = if subgoal.kind == kind { error } else { 0.0 };
            subgoal.point = subgoal.point.map(|[row, column]| [row - error, column]);
            Ok(scene.scripted(&subgoal))
        };
        let play = |scene: PlaceInOrder| play(scene, Attempt::new(&encoders, "place it", 0, None)?, act);
        play_all(Driver::Planner, 3, 0, &|_, _| {}, play).unwrap()
    }

    #[test]
    fn the_scripted_controller_succeeds_with_the_true_subgoals_and_fails_where_a_point_is_wrong() {
        let right = scripted(Subgoal::PICK, 0.0);
        assert_eq!((right.rate.placed, right.never_gripped), (3, 0));
        assert!(right.median_drop_error_px.unwrap() < 2.0);
        let missed = scripted(Subgoal::PICK, 15.0);
        assert_eq!((missed.rate.out_of_time, missed.never_gripped, missed.median_drop_error_px), (3, 3, None));
        let misplaced = scripted(Subgoal::PLACE, 15.0);
        assert_eq!((misplaced.rate.dropped, misplaced.never_gripped), (3, 0));
        assert!((misplaced.median_drop_error_px.unwrap() - 15.0).abs() < 2.0);
    }
}
