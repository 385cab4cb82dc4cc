//! Which row groups a rank's coming steps need, and their downloads.

use std::cell::{Cell, OnceCell};
use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytes::Bytes;
use futures::FutureExt;
use futures::future::{RemoteHandle, try_join};
use tokio::sync::Semaphore;

use crate::lanes::{Lane, lanes};
use crate::sample::Blocks;
use crate::shard::rows_between_samples;
use crate::text::Tokens;
use crate::{Dataset, LoaderConfig, Mixture, Order, Pick, Result};

pub(super) struct Downloads {
    pub turns: Semaphore,
    /// Whether a group's instructions come with it.
    pub text: bool,
    pub bytes: AtomicU64,
}

/// A group, and the row of it at which a sample starts. A group stays in memory while any of these points to it.
type Start = (Rc<SharedGroup>, usize);

pub(super) struct Planner {
    step: u64,
    slots: Range<usize>,
    streams: Vec<Stream>,
    /// For the datasets that the streams draw from, by their place in the mixture.
    sources: HashMap<usize, Source>,
    downloads: Arc<Downloads>,
}

struct Stream {
    lane: Lane,
    /// How many samples the lane has given, to any rank.
    draws: u64,
    /// The rest of its window.
    window: VecDeque<(Pick, Start)>,
    /// The groups that stand in for the window's excluded ones, which stay in memory as long as those would.
    substitutes: Vec<Rc<SharedGroup>>,
}

struct Source {
    dataset: Dataset,
    order: Order,
    /// The shard of each training group, and its index there.
    places: Vec<(usize, usize)>,
    /// The step from which each of these episodes is left out.
    excluded: HashMap<u64, u64>,
    in_use: HashMap<usize, Weak<SharedGroup>>,
}

impl Planner {
    pub fn new(mixture: &Mixture, config: &LoaderConfig, downloads: Arc<Downloads>) -> Result<Planner> {
        let (step, slots) = (config.first_step, config.slots.clone());
        let lanes = lanes(mixture.shares(), config.global_batch, &slots);
        let source = |of_dataset: &[Lane]| {
            let Lane { dataset, siblings, .. } = of_dataset[0];
            Ok((dataset, Source::new(mixture, dataset, config.seed, siblings)?))
        };
        let sources = lanes.chunk_by(|a, b| a.dataset == b.dataset).map(source).collect::<Result<_>>()?;
        let stream = |lane: Lane| Stream {
            draws: lane.draws_before(step),
            lane,
            window: VecDeque::new(),
            substitutes: Vec::new(),
        };
        Ok(Planner { step, slots, streams: lanes.into_iter().map(stream).collect(), sources, downloads })
    }

    /// One for each of the rank's slots.
    pub fn next_step(&mut self) -> Vec<Start> {
        let mut starts = Vec::with_capacity(self.slots.len());
        for stream in &mut self.streams {
            let Some(slot) = stream.lane.slot_at(self.step) else { continue };
            let source = self.sources.get_mut(&stream.lane.dataset).expect("every lane's dataset has a source");
            starts.extend(Some(stream.draw(source, self.step)).filter(|_| self.slots.contains(&slot)));
        }
        self.step += 1;
        self.sources.values_mut().for_each(|source| source.in_use.retain(|_, group| group.strong_count() > 0));
        starts.iter().for_each(|(group, _)| group.request(&self.downloads));
        starts
    }
}

impl Stream {
    fn draw(&mut self, source: &mut Source, step: u64) -> Start {
        let (Lane { dataset, index, .. }, draws) = (&self.lane, self.draws);
        self.draws += 1;
        if self.window.is_empty() {
            let picks = source.order.window_from(draws, *index);
            self.window = picks.into_iter().map(|pick| (pick, source.start(*dataset, pick))).collect();
            self.substitutes.clear();
        }
        let (pick, start) = self.window.pop_front().expect("a window has a sample");
        if source.is_allowed(pick.group, step) {
            return start;
        }
        let pick = source.order.substitute(pick, draws, *index, |group| source.is_allowed(group, step));
        let start = source.start(*dataset, pick);
        self.substitutes.push(start.0.clone());
        start
    }
}

impl Source {
    fn new(mixture: &Mixture, place: usize, seed: u64, lanes: usize) -> Result<Source> {
        let (dataset, exclusions) = (&mixture.datasets()[place], mixture.exclusions().iter());
        let excluded = exclusions.filter(|e| e.dataset == place).map(|e| (e.episode, e.first_step)).collect();
        let shards = &dataset.manifest().shards;
        let training = (0..shards.len()).filter(|&shard| !shards[shard].held_out);
        let places: Vec<_> = training.flat_map(|s| (0..shards[s].groups.len()).map(move |index| (s, index))).collect();
        let sizes = places.iter().map(|&(shard, index)| shards[shard].groups[index].samples).collect();
        Ok(Source {
            dataset: dataset.clone(),
            order: Order::new(seed, lanes, sizes)?,
            places,
            excluded,
            in_use: HashMap::new(),
        })
    }

    fn is_allowed(&self, group: usize, step: u64) -> bool {
        let episode = self.dataset.manifest().shards[self.places[group].0].episode;
        self.excluded.get(&episode).is_none_or(|&first_step| step < first_step)
    }

    fn start(&mut self, place_in_mixture: usize, Pick { group, sample }: Pick) -> Start {
        let ((shard, index), known) = (self.places[group], self.in_use.entry(group).or_default());
        let shared = known.upgrade().unwrap_or_else(|| {
            let (dataset, (requested, download, blocks)) = (self.dataset.clone(), Default::default());
            Rc::new(SharedGroup { dataset, place_in_mixture, shard, index, requested, download, blocks })
        });
        *known = Rc::downgrade(&shared);
        (shared, sample as usize * rows_between_samples(self.dataset.manifest().shards[shard].stride))
    }
}

type Download = RemoteHandle<Result<(Bytes, Vec<Tokens>)>>;

/// A row group that is downloaded and decoded once, however many lanes need it.
pub(super) struct SharedGroup {
    dataset: Dataset,
    pub place_in_mixture: usize,
    shard: usize,
    index: usize,
    requested: Cell<bool>,
    download: Cell<Option<Download>>,
    blocks: OnceCell<Blocks>,
}

impl SharedGroup {
    fn request(&self, downloads: &Arc<Downloads>) {
        if self.requested.replace(true) {
            return;
        }
        let (dataset, downloads, shard, index) = (self.dataset.clone(), downloads.clone(), self.shard, self.index);
        let download = async move {
            let _turn = downloads.turns.acquire().await;
            let shard = &dataset.manifest().shards[shard];
            let group = &shard.groups[index];
            let text = async { if downloads.text { dataset.fetch_text(shard, group).await } else { Ok(Vec::new()) } };
            let (bytes, text) = try_join(dataset.fetch_group(shard, group), text).await?;
            downloads.bytes.fetch_add(bytes.len() as u64, Relaxed);
            Ok((bytes, text))
        };
        let (task, handle) = download.remote_handle();
        tokio::spawn(task);
        self.download.set(Some(handle));
    }

    pub async fn blocks(&self) -> Result<&Blocks> {
        if let Some(download) = self.download.take() {
            let (shard, (bytes, text)) = (&self.dataset.manifest().shards[self.shard], download.await?);
            let rows = self.dataset.decode(shard, &shard.groups[self.index], &bytes)?;
            return Ok(self.blocks.get_or_init(|| Blocks::of(&self.dataset, rows, text)));
        }
        Ok(self.blocks.get().expect("a group is requested when its step is planned"))
    }
}
