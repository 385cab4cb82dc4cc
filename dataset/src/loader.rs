//! Streams one rank's samples. A background thread plans some steps ahead, starts the downloads that those steps
//! need, and decodes and assembles batches as the downloads arrive.

use std::cell::{Cell, OnceCell};
use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytes::Bytes;
use futures::FutureExt;
use futures::future::RemoteHandle;
use tokio::sync::{Semaphore, mpsc};

use crate::error::require;
use crate::sample::Blocks;
use crate::shard::rows_between_samples;
use crate::store::runtime;
use crate::{Dataset, Error, MAX_BLOCKS, Order, Result, Sample};

/// With these two, a global position cannot overflow.
const MAX_BATCH: usize = 1 << 20;
const MAX_STEP: u64 = 1 << 40;

#[derive(Clone, Debug)]
pub struct LoaderConfig {
    pub seed: u64,
    pub global_batch: usize,
    /// This rank's part of the global batch.
    pub slots: Range<usize>,
    /// Counted from 0.
    pub first_step: u64,
    /// Blocks in a sample.
    pub blocks: usize,
    /// State and actions are padded to this many columns.
    pub width: usize,
}

impl LoaderConfig {
    /// A rank with few samples takes short steps, and so must look further ahead.
    fn steps_planned(&self) -> usize {
        (256 / self.slots.len()).clamp(16, 64)
    }

    fn batches_ready(&self) -> usize {
        self.steps_planned() / 8
    }

    fn downloads_in_flight(&self) -> usize {
        (4 * self.slots.len()).clamp(16, 64)
    }
}

/// Dropping it cancels its downloads and waits for nothing.
pub struct Loader {
    batches: mpsc::Receiver<Result<Vec<Sample>>>,
    failure: Option<Error>,
    downloads: Arc<Downloads>,
}

struct Downloads {
    turns: Semaphore,
    bytes: AtomicU64,
}

impl Loader {
    pub fn start(dataset: &Dataset, config: LoaderConfig) -> Result<Loader> {
        let LoaderConfig { global_batch, ref slots, first_step, blocks, .. } = config;
        require!(global_batch <= MAX_BATCH, "a global batch of {global_batch} is above the limit of {MAX_BATCH}");
        require!(first_step <= MAX_STEP, "step {first_step} is above the limit of {MAX_STEP}");
        require!(!slots.is_empty() && slots.end <= global_batch, "a batch of {global_batch} has no slots {slots:?}");
        require!((1..=MAX_BLOCKS).contains(&blocks), "a sample has 1 to {MAX_BLOCKS} blocks, not {blocks}");
        dataset.robot().check_fits(config.width)?;

        let (sender, batches) = mpsc::channel(config.batches_ready());
        let downloads =
            Arc::new(Downloads { turns: Semaphore::new(config.downloads_in_flight()), bytes: AtomicU64::new(0) });
        let (runtime, dataset, shared) = (runtime()?, dataset.clone(), downloads.clone());
        let run = move || {
            runtime.block_on(async {
                tokio::select! {
                    () = sender.closed() => {}
                    Err(error) = produce(dataset, config, shared, &sender) => drop(sender.send(Err(error)).await),
                }
            })
        };
        let spawned = std::thread::Builder::new().name("loader".into()).spawn(run);
        spawned.map_err(|error| Error::System(format!("cannot start the loader's thread: {error}")))?;
        Ok(Loader { batches, failure: None, downloads })
    }

    /// What it has downloaded so far, for later steps too.
    pub fn bytes_read(&self) -> u64 {
        self.downloads.bytes.load(Relaxed)
    }

    /// The next step's samples for this rank's slots, in order. After an error, every call returns that error.
    pub fn next_batch(&mut self) -> Result<Vec<Sample>> {
        let stopped = || self.failure.clone().unwrap_or(Error::System("the loader's thread has stopped".into()));
        let batch = futures::executor::block_on(self.batches.recv()).unwrap_or_else(|| Err(stopped()));
        batch.inspect_err(|error| self.failure = Some(error.clone()))
    }
}

async fn produce(
    dataset: Dataset,
    config: LoaderConfig,
    downloads: Arc<Downloads>,
    batches: &mpsc::Sender<Result<Vec<Sample>>>,
) -> Result<()> {
    let mut planner = Planner::new(&dataset, &config, downloads)?;
    let mut planned: VecDeque<_> = (0..config.steps_planned()).map(|_| planner.next_step()).collect();
    while let Some(step) = planned.pop_front() {
        let mut batch = Vec::with_capacity(step.len());
        for (group, row) in step {
            batch.push(group.blocks(&dataset).await?.sample(row, config.blocks, config.width));
        }
        if batches.send(Ok(batch)).await.is_err() {
            break;
        }
        planned.push_back(planner.next_step());
    }
    Ok(())
}

/// A group, and the row of it at which a sample starts. A group stays in memory while any of these points to it.
type Start = (Rc<SharedGroup>, usize);

struct Planner {
    dataset: Dataset,
    order: Order,
    step: u64,
    first_slot: usize,
    /// The rest of each lane's window.
    lanes: Vec<VecDeque<Start>>,
    /// The shard of each training group, and its index there.
    places: Vec<(usize, usize)>,
    in_use: HashMap<usize, Weak<SharedGroup>>,
    downloads: Arc<Downloads>,
}

impl Planner {
    fn new(dataset: &Dataset, config: &LoaderConfig, downloads: Arc<Downloads>) -> Result<Planner> {
        let shards = &dataset.manifest().shards;
        let training = (0..shards.len()).filter(|&shard| !shards[shard].held_out);
        let places: Vec<_> = training.flat_map(|s| (0..shards[s].groups.len()).map(move |index| (s, index))).collect();
        let sizes = places.iter().map(|&(shard, index)| shards[shard].groups[index].samples).collect();
        Ok(Planner {
            dataset: dataset.clone(),
            order: Order::new(config.seed, config.global_batch, sizes)?,
            step: config.first_step,
            first_slot: config.slots.start,
            lanes: vec![VecDeque::new(); config.slots.len()],
            places,
            in_use: HashMap::new(),
            downloads,
        })
    }

    fn next_step(&mut self) -> Vec<Start> {
        for lane in 0..self.lanes.len() {
            if self.lanes[lane].is_empty() {
                let picks = self.order.window_from(self.step, self.first_slot + lane);
                self.lanes[lane] = picks.into_iter().map(|pick| self.start(pick.group, pick.sample)).collect();
            }
        }
        self.step += 1;
        self.in_use.retain(|_, group| group.strong_count() > 0);
        let starts: Vec<Start> = self.lanes.iter_mut().filter_map(VecDeque::pop_front).collect();
        starts.iter().for_each(|(group, _)| group.request(&self.dataset, &self.downloads));
        starts
    }

    fn start(&mut self, group: usize, sample: u32) -> Start {
        let (shard, index) = self.places[group];
        let known = self.in_use.entry(group).or_default();
        let shared = known.upgrade().unwrap_or_else(|| Rc::new(SharedGroup { shard, index, ..SharedGroup::default() }));
        *known = Rc::downgrade(&shared);
        (shared, sample as usize * rows_between_samples(self.dataset.manifest().shards[shard].stride))
    }
}

/// A row group that is downloaded and decoded once, however many lanes need it.
#[derive(Default)]
struct SharedGroup {
    shard: usize,
    index: usize,
    requested: Cell<bool>,
    download: Cell<Option<RemoteHandle<Result<Bytes>>>>,
    blocks: OnceCell<Blocks>,
}

impl SharedGroup {
    fn request(&self, dataset: &Dataset, downloads: &Arc<Downloads>) {
        if self.requested.replace(true) {
            return;
        }
        let (dataset, downloads, shard, index) = (dataset.clone(), downloads.clone(), self.shard, self.index);
        let download = async move {
            let _turn = downloads.turns.acquire().await;
            let shard = &dataset.manifest().shards[shard];
            let bytes = dataset.fetch_group(shard, &shard.groups[index]).await?;
            downloads.bytes.fetch_add(bytes.len() as u64, Relaxed);
            Ok(bytes)
        };
        let (task, handle) = download.remote_handle();
        tokio::spawn(task);
        self.download.set(Some(handle));
    }

    async fn blocks(&self, dataset: &Dataset) -> Result<&Blocks> {
        if let Some(download) = self.download.take() {
            let shard = &dataset.manifest().shards[self.shard];
            let rows = dataset.decode(shard, &shard.groups[self.index], &download.await?)?;
            return Ok(self.blocks.get_or_init(|| Blocks::of(dataset, rows)));
        }
        Ok(self.blocks.get().expect("a group is requested when its step is planned"))
    }
}
