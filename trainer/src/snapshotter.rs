//! One rank's part in a snapshot. The step waits only for a copy on the CPU, and for nothing on a GPU.

use std::ops::Range;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use lockstep_nn::Buffer;
use lockstep_run::Result;
use lockstep_run::checkpoint::{Entry, File, OptimizerState, Progress, sha256};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use crate::job::{Event, Job, RankInfo, Supervisor};
use crate::process_group::Downloader;
use crate::replica::{Piece, Replica};
use crate::snapshot::{CacheAddress, Copied, Share, SnapshotId, thread_time};

pub(crate) struct Snapshotter {
    supervisor: Arc<dyn Supervisor>,
    attempt: u64,
    caches: Vec<CacheAddress>,
    patience: Duration,
    downloader: Box<dyn Downloader>,
    /// Made for the first snapshot, and used again. They are with the thread while one is under way.
    files: Option<Files>,
    sending: Option<JoinHandle<Files>>,
}

/// A safetensors file for each optimizer state, with this rank's part of each parameter.
struct Files {
    files: Vec<(OptimizerState, Vec<Entry>, Vec<u8>)>,
    /// One for each slice that is copied.
    places: Vec<Place>,
}

/// A slice's file, and the offset in that of each range of its values.
struct Place {
    file: usize,
    pieces: Vec<(Range<usize>, usize)>,
}

/// This rank's slice of each bucket of each state, and the parameters' parts in it.
fn slices(replica: &Replica) -> impl Iterator<Item = (usize, Buffer, Vec<Piece>)> {
    let of_state = |(file, state)| replica.own_slices(state).map(move |(slice, pieces)| (file, slice, pieces));
    replica.states().into_iter().enumerate().flat_map(of_state)
}

impl Snapshotter {
    pub fn new(job: &Job, rank_info: &RankInfo, replica: &Replica, supervisor: &Arc<dyn Supervisor>) -> Result<Self> {
        Ok(Snapshotter {
            supervisor: supervisor.clone(),
            attempt: job.attempt,
            caches: rank_info.caches.clone(),
            patience: job.cache_patience(),
            downloader: replica.group.downloader(slices(replica).map(|(_, slice, _)| slice).collect())?,
            files: None,
            sending: None,
        })
    }

    /// Begins a snapshot of the state as it is now. Its outcome goes to the supervisor, with `waits_for`.
    pub fn take(&mut self, replica: &Replica, progress: &Progress, waits_for: Option<u64>) {
        self.finish();
        let mut files = self.files.take().unwrap_or_else(|| Files::of(replica));
        let began = thread_time();
        let download = self.downloader.begin(&mut |slice, values| files.fill(slice, values));
        let pause = thread_time() - began;

        let id = SnapshotId { attempt: self.attempt, step: progress.step };
        let (rank, ranks) = (replica.group.rank, replica.group.ranks);
        let share = Share { id, rank, ranks, progress: progress.clone(), files: Vec::new() };
        let (supervisor, caches, patience) = (self.supervisor.clone(), self.caches.clone(), self.patience);
        self.sending = Some(std::thread::spawn(move || {
            let (began, mut copied_after) = (Instant::now(), None);
            let downloaded = download.map_or(Ok(()), |download| {
                download(&mut |slice, values| {
                    copied_after.get_or_insert_with(|| began.elapsed());
                    files.fill(slice, values);
                })
            });
            let sent =
                downloaded.map_err(|error| error.to_string()).and_then(|()| files.send(share, &caches, patience));
            // Beside a GPU, cores are idle, and only the copy can hold up the next exchange. On CPUs, the step's threads
            // make up for the one whose core is taken.
            let used = thread_time() + sent.clone().unwrap_or_default();
            let beside = copied_after.unwrap_or(used / rayon::current_num_threads() as u32);
            let copied = Copied { step: id.step, cost: pause + beside, waits_for, failure: sent.err() };
            supervisor.report(Event::Copied(copied));
            files
        }));
    }

    /// Waits for the snapshot that is under way.
    pub fn finish(&mut self) {
        if let Some(sending) = self.sending.take() {
            self.files = Some(sending.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        }
    }
}

impl Files {
    fn of(replica: &Replica) -> Files {
        let slices = Vec::from_iter(slices(replica));
        let name = |piece: &Piece| &replica.layout.parameters[piece.parameter].name;
        let longest = slices.iter().flat_map(|(_, _, pieces)| pieces).map(|piece| piece.range.len()).max();
        let zeros = vec![0; longest.unwrap_or(0) * size_of::<f32>()];
        let mut all = Files { files: Vec::new(), places: Vec::new() };
        for (file, state) in replica.states().into_iter().enumerate() {
            let own = || slices.iter().filter(|slice| slice.0 == file).map(|(_, _, pieces)| pieces);
            let entry = |piece: &Piece| Entry {
                name: name(piece).clone(),
                shape: vec![piece.range.len()],
                start: Some(piece.start),
                sha256: None,
            };
            let entries = Vec::from_iter(own().flatten().map(entry));
            let views = entries.iter().map(|entry| {
                let view =
                    TensorView::new(Dtype::F32, entry.shape.clone(), &zeros[..entry.elements() * size_of::<f32>()]);
                (&entry.name, view.expect("it has that length"))
            });
            let bytes = safetensors::serialize(views, None).expect("the views are whole");
            let (header, metadata) = SafeTensors::read_metadata(&bytes).expect("it has just been written");
            let offset =
                |piece| size_of::<u64>() + header + metadata.info(name(piece)).expect("it is there").data_offsets.0;
            for pieces in own() {
                let pieces = pieces.iter().map(|piece| (piece.range.clone(), offset(piece))).collect();
                all.places.push(Place { file, pieces });
            }
            all.files.push((state, entries, bytes));
        }
        all
    }

    fn fill(&mut self, slice: usize, values: &[f32]) {
        let Place { file, pieces } = &self.places[slice];
        for (range, offset) in pieces {
            let bytes: &[u8] = bytemuck::cast_slice(&values[range.clone()]);
            self.files[*file].2[*offset..][..bytes.len()].copy_from_slice(bytes);
        }
    }

    /// Lists the files in `share`, and gives it to each cache. Returns the processor time that this took them.
    fn send(
        &self,
        mut share: Share,
        caches: &[CacheAddress],
        patience: Duration,
    ) -> std::result::Result<Duration, String> {
        let mut contents = Vec::new();
        for (state, entries, bytes) in self.files.iter().filter(|(_, entries, _)| !entries.is_empty()) {
            let name = format!("{}-rank-{}.safetensors", state.name(), share.rank);
            let (size, tensors) = (bytes.len() as u64, entries.clone());
            share.files.push(File { name, state: *state, size, sha256: sha256(bytes), tensors });
            contents.push(&bytes[..]);
        }
        let put = |cache: &CacheAddress| {
            cache.put(&share, &contents, patience).map_err(|error| format!("{}: {error}", cache.address))
        };
        caches.iter().map(put).sum()
    }
}
