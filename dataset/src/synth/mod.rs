//! A synthetic two-handed task: take a pot by both handles and carry it to a mat.
//!
//! The images show where the pot and the mat are. A weight rolls about inside the closed pot, and each hand must
//! squeeze in proportion to the load on its handle. The fingers stop at the handle however hard they are told to
//! close, so only touch shows that load.

mod canvas;
mod expert;
mod render;
mod scene;
mod simulator;

pub use simulator::{Outcome, Simulator};

use lockstep_store::{Result, Store, require};

use crate::dataset::Dataset;
use crate::episode::{Episode, Motion, Series};
use crate::image_columns::to_store;
use crate::manifest::Shard;
use crate::random::Random;
use crate::robot::View;
use crate::tally::Tally;
use crate::workers::{counter, in_parallel, workers};
use crate::writer::{MAX_EPISODES, Writer, check_stride, check_vacant};
use crate::{HORIZON, Progress, eef62, pixels};
use expert::Style;
use render::render;
use scene::{Scene, TOUCH};

/// The expert needs 6 to 8 s.
const MAX_FRAMES: usize = 200;
/// The frames of a recovery at which a sample starts. It goes on for one chunk more.
const RECOVERY_FRAMES: usize = 4;
const HEAD_CAMERA_HEIGHT: usize = 240;
/// Episodes between two merges of their statistics, which wait in memory until then.
const EPISODES_FOR_A_WORKER: usize = 16;

/// The flags of `lockstep data synth`.
#[derive(Clone, Debug)]
pub struct SynthOptions {
    /// The number of demonstrations, held-out ones included.
    pub episodes: usize,
    /// The seed of all scenes.
    pub seed: u64,
    /// How many to hold out. By default a tenth of the episodes, and at least one if there are two.
    pub holdout: Option<usize>,
    /// Frames between the starts of training samples.
    pub stride: usize,
}

/// Writes demonstrations of the task. Progress is counted in episodes.
pub fn synth(out: &str, options: &SynthOptions, progress: Progress) -> Result<Dataset> {
    synth_with_recoveries(out, options, 0, progress)
}

/// Puts that many short episodes first, each of which begins after a mishap. A policy needs them to drive the simulator.
pub fn synth_with_recoveries(
    out: &str,
    options: &SynthOptions,
    recoveries: usize,
    progress: Progress,
) -> Result<Dataset> {
    check_stride(options.stride)?;
    let style = if recoveries > 0 { Style::Careful } else { Style::Brisk };
    let writer = Writer::new(Store::open(out)?, Simulator::robot(), pixels::encoder(), options.stride)?;
    let (shards, tally) = write_all(&writer, options, recoveries, progress, |id, held_out| {
        let mut random = Random::new(options.seed, id, 0, "scene");
        let frames = (id < recoveries as u64).then_some(RECOVERY_FRAMES);
        let scene = if frames.is_some() { expert::after_mishap(&mut random) } else { Scene::new(&mut random) };
        let episode = demonstrate(scene, style, [options.seed, id], frames, held_out)?;
        let tally = Tally::of(&writer.robot, &episode.motion);
        Ok((writer.write(episode, held_out)?, tally))
    })?;
    writer.commit(writer.manifest(Simulator::robot(), shards, &tally)?, 1)
}

/// Generates episodes in parallel, `extra` ones first. `write` is given an id, and whether that one is held out.
pub fn write_all(
    writer: &Writer,
    &SynthOptions { episodes, holdout, .. }: &SynthOptions,
    extra: usize,
    progress: Progress,
    write: impl Fn(u64, bool) -> Result<(Shard, Tally)> + Sync,
) -> Result<(Vec<Shard>, Tally)> {
    require!((1..=MAX_EPISODES).contains(&episodes), "--episodes is {episodes}, but must be from 1 to {MAX_EPISODES}");
    let holdout = holdout.unwrap_or((episodes / 10).max(1).min(episodes - 1));
    require!(holdout < episodes, "--holdout {holdout} leaves none of the {episodes} episodes to train on");
    let episodes = episodes.saturating_add(extra);
    require!(episodes <= MAX_EPISODES, "--episodes and --recoveries are more than {MAX_EPISODES} together");
    check_vacant(&writer.store)?;
    let mut shards = Vec::new();
    let mut tally = Tally::default();
    let count_one = counter(progress, episodes);
    let write = |&id: &usize| write(id as u64, id >= episodes - holdout).inspect(|_| count_one());
    for ids in Vec::from_iter(0..episodes).chunks(EPISODES_FOR_A_WORKER * workers()) {
        for (shard, of_episode) in in_parallel(ids, write)? {
            tally.merge(&of_episode.held_out(shard.held_out));
            shards.push(shard);
        }
    }
    Ok((shards, tally))
}

/// Until the task is done, or else with samples at only the first `sampled` frames.
fn demonstrate(
    mut scene: Scene,
    style: Style,
    [seed, id]: [u64; 2],
    sampled: Option<usize>,
    with_head_camera: bool,
) -> Result<Episode> {
    let [mut sensor_noise, mut tremor] = ["touch noise", "tremor"].map(|purpose| Random::new(seed, id, 0, purpose));
    let (mut states, mut actions) = (Series::new(eef62::WIDTH), Series::new(eef62::WIDTH));
    let mut touch = Series::new(TOUCH.fingers * TOUCH.channels);
    let (mut latent, mut head_camera) = (pixels::black(0), Vec::new());
    let mut images = vec![Vec::new(); View::ALL.len()];
    while sampled.map_or(!scene.is_done() && states.len() < MAX_FRAMES, |sampled| states.len() < sampled + HORIZON) {
        if sampled.is_none_or(|sampled| states.len() < sampled) {
            let mut tile = pixels::black(1).values;
            for (view, jpegs) in View::ALL.into_iter().zip(&mut images) {
                let image = render(&scene, view, pixels::VIEW_HEIGHT);
                pixels::paint(&mut tile, view, &image);
                jpegs.push(to_store(&image)?);
            }
            latent.values.append(&mut tile);
        }
        if with_head_camera {
            head_camera.push(pixels::jpeg(&render(&scene, View::Head, HEAD_CAMERA_HEIGHT))?.into());
        }
        states.values.extend(scene.state());
        touch.values.extend(scene.touch(&mut sensor_noise));
        actions.values.extend(expert::act(&scene, style));
        scene.step(&expert::carry_out(&scene, style, &mut tremor));
    }
    let motion = Motion { state: states, action: actions, touch: Some(touch) };
    Ok(Episode {
        id,
        task: Simulator::TASK.into(),
        later_tasks: Vec::new(),
        origin: None,
        motion,
        latent,
        head_camera,
        images,
    })
}
