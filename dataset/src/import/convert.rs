//! From one recorded episode to its shard and its receipt.

use half::f16;
use lockstep_store::{Error, Result, require};

use super::clips::Stream;
use super::frames::{Decoding, LivenessCheck};
use super::identity::{contents, read_contents};
use super::job::Job;
use super::options::Latents;
use super::precomputed::read_latents;
use super::receipts::{Outcome, Receipt, Written};
use super::recording::Entry;
use super::video::{DecodeOptions, Kept};
use super::{frames, or_skipped, unusable};
use crate::episode::{Episode, Series};
use crate::manifest::Skipped;
use crate::pixels;
use crate::robot::{Camera, View};
use crate::tally::Tally;
use crate::views::{FrameEncoder, black_tile, place};

const TILES_AT_ONCE: usize = 8;

type Views<'a> = Vec<(Option<View>, LivenessCheck<'a>)>;

impl Job<'_> {
    /// Converts an episode, and records the outcome.
    pub fn convert(&self, entry: &Entry, held_out: bool, decoding: &Decoding) -> Result<Outcome> {
        match or_skipped(entry.id, self.read(entry, held_out, decoding))? {
            Ok((episode, warnings, contents)) => {
                let tally = Tally::of(&self.writer.robot, &episode.motion).held_out(held_out);
                let tally = self.receipts.put_tally(&self.writer, entry.id, &tally)?;
                let shard = self.writer.write(episode, held_out)?;
                self.record(entry, Some(contents), Outcome::Written(Box::new(Written { shard, tally, warnings })))
            }
            Err(Skipped { reason, .. }) if self.options.skip_bad => self.skip(entry, reason),
            Err(skipped) => Err(unusable(self.source, &[skipped], true)),
        }
    }

    /// Returns the episode, what is odd about it, and the hash for its receipt.
    fn read(&self, entry: &Entry, held_out: bool, decoding: &Decoding) -> Result<(Episode, Vec<String>, String)> {
        let source = self.source;
        let table = source.table(entry)?;
        let grid = &table.grid;
        let mut warnings = table.warnings.clone();
        let stores = self.writer.robot.stores_images();
        let watch = |stores: bool, warnings: &mut Vec<String>, see: &dyn Fn(&mut Views) -> Result<Series<f16>>| {
            let only_monitoring = !stores && matches!(source.latents, Latents::Precomputed(_));
            let cameras = if only_monitoring { usize::from(held_out) } else { usize::MAX };
            decoding.with_fallbacks(source, entry, |options, segments| {
                let open = |(at, camera): (usize, &Camera)| {
                    let stream = Stream { source, entry, camera: at };
                    let stored = camera.stored.filter(|_| stores);
                    let options = DecodeOptions { jpegs: held_out && at == 0, stored, ..options };
                    let frames = frames::open(stream, &table, options, segments.get(at).and_then(Option::as_ref))?;
                    Ok((
                        camera.view,
                        LivenessCheck::new(frames, stream.name(), &self.writer.robot, &table.state.series),
                    ))
                };
                let mut views = source.cameras.iter().enumerate().take(cameras).map(open).collect::<Result<Views>>()?;
                let latent = see(&mut views)?;
                let mut odd = Vec::new();
                let jpegs = views.into_iter().map(|(_, frames)| frames.finish(&mut odd)).collect::<Result<Vec<_>>>()?;
                warnings.append(&mut odd);
                Ok((latent, jpegs))
            })
        };
        let (latent, jpegs): (_, Vec<Kept>) = match &source.latents {
            Latents::Precomputed(_) => {
                let latent = read_latents(&source.files, entry, &table)?;
                // The episode is usable without its videos.
                let mut decode_images =
                    |stores: bool, lack: &str| match watch(stores, &mut warnings, &|views| paint(views, grid)) {
                        Err(Error::Invalid(cause)) => {
                            warnings.push(format!("{lack}, as {cause}"));
                            Ok(None)
                        }
                        decoded => decoded.map(|(_, jpegs)| Some(jpegs)),
                    };
                let mut jpegs = if stores { decode_images(true, "it has no images")? } else { None };
                if jpegs.is_none() {
                    jpegs = decode_images(false, "its monitoring video has no camera")?;
                }
                (latent, jpegs.unwrap_or_default())
            }
            Latents::None => (Series::new(0), Vec::new()),
            Latents::Pixels => watch(stores, &mut warnings, &|views| paint(views, grid))?,
            Latents::Encoded(encoder) => watch(stores, &mut warnings, &|views| encode(views, grid, &**encoder))?,
        };
        let head_camera = jpegs.first().map_or(Vec::new(), |jpegs| jpegs.monitoring.clone());
        let images = jpegs.into_iter().map(|jpegs| jpegs.stored).filter(|stored| !stored.is_empty()).collect();

        let (task, later_tasks) = (table.tasks[0].1.clone(), table.tasks[1..].to_vec());
        let origin = Some(table.origin());
        let motion = table.motion(&source.timing);
        let contents = contents(source, &table, &latent)?;
        let episode = Episode { id: self.id(entry), task, later_tasks, origin, motion, latent, head_camera, images };
        Ok((episode, warnings, contents))
    }

    pub fn skip(&self, entry: &Entry, reason: String) -> Result<Outcome> {
        self.record(entry, read_contents(self.source, entry)?, Outcome::Skipped(reason))
    }

    fn record(&self, entry: &Entry, contents: Option<String>, outcome: Outcome) -> Result<Outcome> {
        let receipt = Receipt { files: self.files_of(entry), contents, outcome };
        self.receipts.put(entry.id, &receipt).map(|()| receipt.outcome)
    }
}

fn paint(views: &mut Views, grid: &[usize]) -> Result<Series<f16>> {
    let (mut latent, mut latents) = (pixels::black(1).values, pixels::black(0));
    latents.values.reserve_exact(grid.len() * latent.len());
    for steps in grid.chunk_by(usize::eq) {
        for (view, frames) in views.iter_mut() {
            let image = frames.view(steps[0])?;
            view.iter().for_each(|&view| pixels::paint(&mut latent, view, image));
        }
        steps.iter().for_each(|_| latents.values.extend_from_slice(&latent));
    }
    Ok(latents)
}

fn encode(views: &mut Views, grid: &[usize], encoder: &dyn FrameEncoder) -> Result<Series<f16>> {
    let mut latents = Series::new(encoder.describe().latent.iter().product());
    // Without a camera every tile is the same.
    let rows: Vec<&[usize]> = grid.chunk_by(|a, b| a == b || views.is_empty()).collect();
    let mut tile = black_tile();
    for rows in rows.chunks(TILES_AT_ONCE) {
        let mut tiles = Vec::new();
        for steps in rows {
            for (view, frames) in views.iter_mut() {
                let image = frames.view(steps[0])?;
                view.iter().for_each(|&view| place(&mut tile, view, image));
            }
            tiles.extend_from_slice(&tile);
        }
        let values: Vec<f16> = encoder.encode(&tiles).into_iter().map(f16::from_f32).collect();
        require!(
            values.iter().all(|value| value.is_finite()),
            "the encoder gives latents that are not finite as float16 near row {}; check its weights",
            rows[0][0]
        );
        for (steps, latent) in rows.iter().zip(values.chunks_exact(latents.width)) {
            steps.iter().for_each(|_| latents.values.extend_from_slice(latent));
        }
    }
    Ok(latents)
}
