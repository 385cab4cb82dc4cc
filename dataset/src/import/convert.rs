//! From one recorded episode to 20 Hz.

use std::ops::Range;

use super::meta::Entry;
use super::source::Source;
use crate::episode::{Episode, Series};
use crate::error::require;
use crate::{RATE_HZ, Result, pixels};

/// A view's quarter of the 160×320 tile, as width:height.
const VIEW_SIZE: &str = "160:80";
const HEAD_CAMERA_SIZE: &str = "640:240:force_original_aspect_ratio=decrease:force_divisible_by=2";

/// Returns the episode and what is odd about it.
pub(super) fn convert(source: &Source, entry: &Entry, held_out: bool) -> Result<(Episode, Vec<String>)> {
    let (mut table, fps) = (source.table(entry.id)?, source.meta.info.fps);
    let (rows, mut warnings) = (table.rows(), Vec::from_iter(table.warning.take()));
    if let Some(length) = entry.length.filter(|&length| length != rows) {
        warnings.push(format!("meta/episodes.jsonl counts {length} rows, but {} has {rows}", table.key));
    }

    let grid = grid(rows, fps);
    let (mut latent, mut head_camera) = (pixels::black(grid.len()), Vec::new());
    for (index, camera) in source.cameras.iter().enumerate() {
        let key = source.find_video(entry.id, camera)?;
        let video = source.fetch_video(&key)?;
        let frames = source.ffmpeg.decode(&key, video.path(), VIEW_SIZE, |frame, picture| {
            steps_of(&grid, frame).for_each(|step| pixels::paint(latent.row_mut(step), camera.view, picture));
            Ok(())
        })?;
        require_frames(&key, frames, rows)?;
        // A recorder may stop a little late. A video that is much longer has another rate or another start.
        require!(
            (frames - rows) as f64 <= fps,
            "{key} has {frames} frames for {rows} rows, too many to pair them; encode it with one frame a row"
        );
        if frames > rows {
            warnings.push(format!("{key} has {frames} frames for {rows} rows, so its end is left out"));
        }
        // Decoded apart, so that an episode's latents are the same whether or not it is held out.
        if held_out && index == 0 {
            source.ffmpeg.decode(&key, video.path(), HEAD_CAMERA_SIZE, |frame, picture| {
                steps_of(&grid, frame).try_for_each(|_| pixels::jpeg(picture).map(|jpeg| head_camera.push(jpeg)))
            })?;
        }
    }

    let resample = |series: &Series<f32>| series.select(grid.iter().copied());
    let (state, action, touch) = (resample(&table.state), resample(&table.action), table.touch.as_ref().map(resample));
    Ok((Episode { id: entry.id, task: entry.task(), state, action, touch, latent, head_camera }, warnings))
}

pub(super) fn require_frames(key: &str, frames: usize, rows: usize) -> Result<()> {
    require!(frames >= rows, "{key} has only {frames} frames for {rows} rows; restore the whole video");
    Ok(())
}

/// The row of each 20 Hz step: the latest one at or before it. Exact for a whole fps, as the division comes last.
fn grid(rows: usize, fps: f64) -> Vec<usize> {
    let row_of = |step: u32| (f64::from(step) * fps / f64::from(RATE_HZ)) as usize;
    (0..=u32::MAX).map(row_of).take_while(|&row| row < rows).collect()
}

fn steps_of(grid: &[usize], row: usize) -> Range<usize> {
    grid.partition_point(|&other| other < row)..grid.partition_point(|&other| other <= row)
}
