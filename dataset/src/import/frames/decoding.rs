//! The quickest way to decode an episode, and the slower ones if that fails.

use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use image::RgbImage;
use lockstep_store::{Error, Result};

use super::{Frames, unless_ffmpegs_fault};
use crate::import::clips::check_count;
use crate::import::recording::{Entry, Usable};
use crate::import::source::Source;
use crate::import::video::{DecodeOptions, Kept, VideoFile, ffmpeg};
use crate::views::{VIEW_HEIGHT, VIEW_WIDTH};
use crate::workers::workers;

/// Where there are fewer episodes than cores, the decoders take the rest.
const MOST_DECODER_THREADS: usize = 8;
/// In keyframes. With H.264's intra refresh, an image is whole only long after what is marked as a keyframe.
const RUN_UP: usize = 2;
/// The most frames in a segment, which take 38 MB.
const MOST_FRAMES: usize = 1000;

pub struct Decoding {
    /// Threads for each video's decoder.
    threads: usize,
    /// Each camera's segment, if it has one.
    segments: Vec<Option<Segment>>,
}

impl Decoding {
    /// Decodes one of `among` episodes that are converted side by side.
    pub fn alone(among: usize) -> Decoding {
        let threads = match workers() / among {
            0 | 1 => 1,
            // They wait for one another's frames, so it takes more of them than cores.
            cores => (2 * cores).min(MOST_DECODER_THREADS),
        };
        Decoding { threads, segments: Vec::new() }
    }

    /// Decodes some episodes of one run together, as far as that works.
    pub fn together(source: &Source, episodes: &[&Usable], among: usize) -> Decoding {
        let segments = (0..source.cameras.len()).map(|camera| Segment::decode(source, episodes, camera)).collect();
        Decoding { segments, ..Decoding::alone(among) }
    }

    /// Whether an episode of a shared video is usable must not depend on how it was tried first. So after a failure it
    /// is tried on one thread, which does not read ahead into a damaged neighbour, and then with a run-up.
    pub fn with_fallbacks<T>(
        &self,
        source: &Source,
        entry: &Entry,
        mut watch: impl FnMut(DecodeOptions, &[Option<Segment>]) -> Result<T>,
    ) -> Result<T> {
        let mut outcome = watch(DecodeOptions { threads: self.threads, ..DecodeOptions::PLAIN }, &self.segments);
        for run_up in [0, RUN_UP] {
            if matches!(outcome, Err(Error::Invalid(_))) && !entry.clips.is_empty() {
                outcome = watch(DecodeOptions { run_up, ..DecodeOptions::PLAIN }, &[]);
            }
        }
        unless_ffmpegs_fault(source, entry, outcome)
    }
}

/// Short episodes that follow one another in a shared video, decoded together into a temporary file. Starting ffmpeg
/// takes as long as decoding 50 frames.
pub struct Segment {
    frames: Range<usize>,
    images: File,
    jpegs: Kept,
    /// Keeps it open for the episodes.
    _video: Arc<VideoFile>,
}

/// Cuts episodes, but for those that are `left_out`, into runs that can share their segments. The last ones are short, so
/// that all threads end together.
pub fn runs<'a, 'b>(mut episodes: &'a [Usable<'b>], left_out: impl Fn(&Usable) -> bool) -> Vec<&'a [Usable<'b>]> {
    let mut rows_left: usize = episodes.iter().filter(|episode| !left_out(episode)).map(rows).sum();
    let mut runs = Vec::new();
    while let [first, later @ ..] = episodes {
        if left_out(first) {
            episodes = later;
            continue;
        }
        let most = MOST_FRAMES.min(rows_left / workers());
        let mut rows_of_run = rows(first);
        let joins = |next: &&Usable| {
            rows_of_run += rows(next);
            !first.videos.is_empty() && next.videos == first.videos && rows_of_run <= most && !left_out(next)
        };
        let run;
        (run, episodes) = episodes.split_at(1 + later.iter().take_while(joins).count());
        rows_left -= run.iter().map(rows).sum::<usize>();
        runs.push(run);
    }
    runs
}

fn rows(episode: &Usable) -> usize {
    episode.row_count.0
}

impl Segment {
    /// Of some episodes of one run. `None` if anything is amiss: each is then decoded alone, and finds its own faults.
    fn decode(source: &Source, episodes: &[&Usable], camera: usize) -> Option<Segment> {
        let [first, _, ..] = episodes else { return None };
        let (_, key) = first.videos.iter().find(|(at, _)| *at == camera)?;
        let video = source.videos.shared(&source.files, key).ok()?;
        let frames_of = |episode: &&Usable| {
            let clip = episode.entry.clips.get(camera)?;
            Some(check_count(source, key, Some(clip), episode.row_count, video.timeline.frames()).ok()?.0)
        };
        let own = episodes.iter().map(frames_of).collect::<Option<Vec<_>>>()?;
        let frames = own.into_iter().reduce(|a, b| a.start.min(b.start)..a.end.max(b.end))?;
        // They lie far apart.
        if frames.len() > 2 * episodes.iter().copied().map(rows).sum::<usize>() {
            return None;
        }

        let window = video.timeline.window(frames.clone(), 0);
        let options = DecodeOptions { stored: source.cameras[camera].stored, ..DecodeOptions::PLAIN };
        let mut decoder = ffmpeg::decode(&video.file.path, Some(window), options).ok()?;
        let mut images = tempfile::tempfile().ok()?;
        while decoder.advance().ok()? {
            images.write_all(&decoder.image).ok()?;
        }
        // One frame too few would shift all episodes after it.
        let jpegs = decoder.finish(key).ok().filter(|_| decoder.frames == frames.len())?;
        Some(Segment { frames, images, jpegs, _video: video })
    }

    /// An episode that begins at the video's frame `first`, and whose frames show the rows `grid`.
    pub(super) fn replay(&self, first: usize, grid: &[usize], warning: Option<String>) -> impl Frames + use<'_> {
        let image = RgbImage::new(VIEW_WIDTH, VIEW_HEIGHT);
        let first = first - self.frames.start;
        let jpegs = self.jpegs.select(grid.iter().map(|row| first + row));
        SegmentFrames { images: &self.images, first, image, jpegs, warning }
    }
}

struct SegmentFrames<'a> {
    images: &'a File,
    first: usize,
    image: RgbImage,
    jpegs: Kept,
    warning: Option<String>,
}

impl Frames for SegmentFrames<'_> {
    fn view(&mut self, row: usize) -> Result<&RgbImage> {
        let offset = (self.first + row) * self.image.len();
        let lost = |error| Error::System(format!("cannot read decoded frames back from TMPDIR: {error}"));
        self.images.read_exact_at(&mut self.image, offset as u64).map_err(lost)?;
        Ok(&self.image)
    }

    fn finish(self: Box<Self>, warnings: &mut Vec<String>) -> Result<Kept> {
        warnings.extend(self.warning);
        Ok(self.jpegs)
    }
}
