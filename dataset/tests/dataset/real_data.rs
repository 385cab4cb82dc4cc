//! Recordings of real robots, from the folder that `LOCKSTEP_REAL_DATA` names. `docs/data.md` gives their sources.

use std::path::{Path, PathBuf};
use std::process::Command;

use lockstep_dataset::{ActionKind, Dataset, ImportOptions};

use crate::blocks::blocks;
use crate::{Made, assert_close, assert_refused, holding_out, say_skipped};

fn recording(name: &str) -> Option<PathBuf> {
    let root = std::env::var_os("LOCKSTEP_REAL_DATA");
    if root.is_none() {
        say_skipped("LOCKSTEP_REAL_DATA is not set");
    }
    Some(PathBuf::from(root?).join(name))
}

/// The errors of "repeat" and "mean" over the 351 held-out chunks that fit in their episode.
#[track_caller]
fn assert_baselines(dataset: &Dataset, expected: [f32; 2]) {
    let (mut chunks, mut sums) = (0, [0.0; 2]);
    for id in dataset.held_out() {
        let episode = dataset.held_out_episode(id, 26).unwrap();
        for start in 0..=episode.frames() - 16 {
            let (sample, guesses) =
                (episode.sample(start), [episode.repeat_baseline(start).unwrap(), episode.mean_baseline()]);
            for (sum, guess) in sums.iter_mut().zip(guesses) {
                let pairs = sample.target[..16 * 26].iter().zip(guess.iter().cycle());
                *sum += pairs.map(|(truth, guess)| f64::from(truth - guess).powi(2)).sum::<f64>();
            }
            chunks += 1;
        }
    }
    assert_eq!((dataset.held_out(), chunks), (vec![98, 99], 351));
    assert_close(&sums.map(|sum| (sum / f64::from(chunks * 16 * 26)) as f32), &expected, 1e-6);
}

/// Decodes at full size and averages here. Each step must be close to its own frame, and closer than to a neighbour
/// wherever the two can be told apart.
fn assert_frames(made: &Made, episode: u64, video: &Path, row_of: fn(usize) -> usize) {
    let mut command = Command::new("ffmpeg");
    command.args(["-v", "error", "-i"]).arg(video).args("-f rawvideo -pix_fmt rgb24 -".split(' '));
    let shrink = |frame: &[u8]| {
        let mut view = vec![0.0; 20 * 40 * 3];
        for (at, &level) in frame.iter().enumerate() {
            view[(at / 1920 / 24 * 40 + at % 1920 / 48) * 3 + at % 3] += f32::from(level) / (24.0 * 16.0);
        }
        view
    };
    let frames: Vec<Vec<f32>> = command.output().unwrap().stdout.chunks(640 * 480 * 3).map(shrink).collect();
    // ffmpeg's default conversion to RGB is a level or so darker, which the variance ignores.
    let distance = |a: &[f32], b: &[f32]| {
        let offset = |colour: usize| (colour..2400).step_by(3).map(|at| a[at] - b[at]).sum::<f32>() / 800.0;
        let offsets = [0, 1, 2].map(offset);
        ((0..2400).map(|at| (a[at] - b[at] - offsets[at % 3]).powi(2)).sum::<f32>() / 2400.0).sqrt()
    };
    let mut told_apart = 0;
    for (&(_, step), block) in blocks(made).range((episode, 0)..(episode + 1, 0)) {
        let (view, row) =
            ((0..800).flat_map(|at| block.pixel(at / 40, at % 40)).collect::<Vec<_>>(), row_of(step as usize));
        assert_close(&view, &frames[row], 8.0);
        for other in [row.saturating_sub(1), (row + 1).min(frames.len() - 1)] {
            if distance(&frames[row], &frames[other]) > 0.5 {
                assert!(distance(&view, &frames[row]) < distance(&view, &frames[other]), "step {step}");
                told_apart += 1;
            }
        }
    }
    assert!(told_apart > 100, "{told_apart}");
}

#[test]
fn g1_with_video_gives_the_baselines_and_the_right_frames() {
    let Some(source) = recording("g1_inspire_v21") else { return };
    assert_refused(Made::importing(&source, &holding_out(2)), &["92 of the 100", "episode_000000.mp4", "--skip-bad"]);
    let made = Made::importing(&source, &ImportOptions { skip_bad: true, ..holding_out(2) }).unwrap();
    assert_eq!((made.dataset.samples(), made.skipped().len()), (1058, 92));
    assert_baselines(&made.dataset, [0.135948, 0.499809]);
    let video = source.join("videos/chunk-000/observation.images.cam_high/episode_000099.mp4");
    assert_frames(&made, 99, &video, |step| step * 3 / 2);
}

#[test]
fn g1_without_video_gives_the_baselines() {
    let Some(source) = recording("g1_inspire_v21") else { return };
    for (actions, expected) in [(None, [0.075378, 0.354536]), (Some(ActionKind::Delta), [0.307133, 0.238463])] {
        let made =
            Made::importing(&source, &ImportOptions { cameras: Some(vec![]), actions, ..holding_out(2) }).unwrap();
        assert_eq!(made.dataset.samples(), 23_630);
        assert_baselines(&made.dataset, expected);
    }
}

#[test]
fn cr5_imports_without_flags_despite_its_clock() {
    let Some(source) = recording("cr5_v21") else { return };
    let made = Made::importing(&source, &ImportOptions::default()).unwrap();
    let summary = made.dataset.summary();
    assert_eq!((summary.episodes, summary.frames, summary.state_width, summary.action_width), (5, 1060, 6, 7));
    assert_close(&blocks(&made)[&(0, 0)].state[..3], &[-0.338977, -0.014063, 0.094403], 1e-6);
    let video = source.join("videos/chunk-000/observation.images.top/episode_000001.mp4");
    assert_frames(&made, 1, &video, |step| step / 2);
}
