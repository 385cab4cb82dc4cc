//! From one recorded episode to 20 Hz.

use half::f16;

use super::frames::{self, Frames, Playing, Stretch};
use super::identity::contents;
use super::options::{FrameEncoder, Latents};
use super::precomputed::read_latents;
use super::recording::{Entry, Table};
use super::source::Source;
use super::survey::Usable;
use crate::episode::{Episode, Series};
use crate::error::require;
use crate::views::{black_tile, place};
use crate::workers::workers;
use crate::{Error, Result, View, pixels};

const TILES_AT_ONCE: usize = 8;
/// Where there are fewer episodes than cores, the decoders take the rest.
const MOST_DECODER_THREADS: usize = 8;

type Views<'a> = Vec<(View, Box<dyn Frames + 'a>)>;

pub(super) struct Converted {
    pub episode: Episode,
    /// What is odd about it.
    pub warnings: Vec<String>,
    /// For its receipt.
    pub contents: String,
}

pub(super) struct Decoding {
    /// For each video's decoder.
    threads: usize,
    /// For each camera.
    stretches: Vec<Option<Stretch>>,
}

impl Decoding {
    /// Of one of `among` episodes that are converted side by side.
    pub fn alone(among: usize) -> Decoding {
        let threads = match workers() / among {
            0 | 1 => 1,
            // They wait for one another's frames, so it takes more of them than cores.
            cores => (2 * cores).min(MOST_DECODER_THREADS),
        };
        Decoding { threads, stretches: Vec::new() }
    }

    /// Of some episodes of one run, as far as they can be decoded together.
    pub fn together(source: &Source, episodes: &[&Usable], among: usize) -> Decoding {
        let stretches = (0..source.cameras.len()).map(|camera| Stretch::decode(source, episodes, camera)).collect();
        Decoding { stretches, ..Decoding::alone(among) }
    }
}

/// The episode gets the id `id`.
pub(super) fn convert(
    source: &Source,
    entry: &Entry,
    id: u64,
    held_out: bool,
    decoding: &Decoding,
) -> Result<Converted> {
    let Decoding { threads, stretches } = decoding;
    let table = source.table(entry)?;
    let (grid, mut warnings) = (&table.grid, table.warnings.clone());
    let mut film = |views: Views| {
        let films = views.into_iter().map(|(_, frames)| frames.finish(&mut warnings)).collect::<Result<Vec<_>>>()?;
        Ok(films.into_iter().next().unwrap_or_default())
    };
    let playing = |camera| Playing { film: held_out && camera == 0, threads: *threads, for_nodes: false };
    let open = |cameras: usize| {
        let open = |at: usize| {
            let stretch = stretches.get(at).and_then(Option::as_ref);
            Ok((source.cameras[at].view, frames::open(source, entry, &table, at, playing(at), stretch)?))
        };
        (0..cameras.min(source.cameras.len())).map(open).collect::<Result<Views>>()
    };
    let (latent, head_camera) = match &source.latents {
        Latents::Precomputed(_) => {
            let latent = read_latents(&source.files, entry, table.rows(), grid)?;
            let filmed =
                open(usize::from(held_out)).and_then(|mut views| paint(&mut views, grid).and_then(|_| film(views)));
            match filmed {
                Err(Error::Invalid(cause)) => {
                    warnings.push(format!("its monitoring video has no camera, as {cause}"));
                    (latent, Vec::new())
                }
                filmed => (latent, filmed?),
            }
        }
        Latents::Pixels => {
            let mut views = open(View::ALL.len())?;
            (paint(&mut views, grid)?, film(views)?)
        }
        Latents::Encoded(encoder) => {
            let mut views = open(View::ALL.len())?;
            (encode(&mut views, grid, &**encoder)?, film(views)?)
        }
    };

    let resample = |series: &Series<f32>| series.select(grid.iter().copied());
    let (state, action) = (resample(&table.state.series), resample(&table.action.series));
    let (touch, origin, Table { tasks, .. }) = (table.touch.as_ref().map(resample), Some(table.origin()), &table);
    let (task, later_tasks) = (tasks[0].1.clone(), tasks[1..].to_vec());
    let episode = Episode { id, task, later_tasks, origin, state, action, touch, latent, head_camera };
    Ok(Converted { contents: contents(source, &table, &episode.latent), episode, warnings })
}

fn paint(views: &mut Views, grid: &[usize]) -> Result<Series<f16>> {
    let (mut latent, mut latents) = (pixels::black(1).values, pixels::black(0));
    latents.values.reserve_exact(grid.len() * latent.len());
    for steps in grid.chunk_by(usize::eq) {
        for (view, frames) in views.iter_mut() {
            pixels::paint(&mut latent, *view, frames.view(steps[0])?);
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
                place(&mut tile, *view, frames.view(steps[0])?);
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
