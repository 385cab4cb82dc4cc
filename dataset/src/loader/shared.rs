//! Row groups that are downloaded and decoded once, however many lanes need them.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use futures::FutureExt;
use futures::future::{RemoteHandle, try_join, try_join_all};
use lockstep_store::Result;
use tokio::sync::Semaphore;

use super::images::{Drawn, ImageDownload};
use crate::blocks::{Blocks, groups_needed};
use crate::dataset::Dataset;
use crate::image_columns::Located;
use crate::images::ImageInput;
use crate::manifest::{Group, Shard};
use crate::nodes::Nodes;
use crate::sample::{Sample, Sampling};
use crate::text::Tokens;

pub(super) struct Downloads {
    pub turns: Semaphore,
    pub sampling: Sampling,
    pub bytes: AtomicU64,
}

struct Downloaded {
    /// Places in the shard, and each one's bytes.
    groups: Vec<usize>,
    bytes: Vec<Bytes>,
    /// The instruction of each row of the first group.
    text: Vec<Tokens>,
}

/// One row group with those that its samples reach into, or all of an episode's.
pub(super) struct SharedGroup {
    dataset: Dataset,
    place_in_mixture: usize,
    shard: usize,
    groups: Range<usize>,
    requested: Cell<bool>,
    download: Cell<Option<RemoteHandle<Result<Downloaded>>>>,
    decoded: OnceCell<Decoded>,
    /// The images that have been requested, by frame. They are kept only if samples have blocks in common.
    images: RefCell<HashMap<usize, ImageDownload>>,
}

enum Decoded {
    Blocks(Box<Blocks>),
    Nodes(Box<dyn Nodes>),
}

impl Downloads {
    async fn fetch(&self, dataset: &Dataset, shard: &Shard, own: Range<usize>) -> Result<Downloaded> {
        let first = &shard.groups[own.start];
        let groups = match dataset.has_nodes() {
            true => own.collect(),
            false => groups_needed(dataset, shard, own.start, &self.sampling),
        };
        let bytes = try_join_all(groups.iter().map(|&at| self.fetch_group(dataset, shard, &shard.groups[at])));
        let text = async {
            if !self.sampling.text {
                return Ok(Vec::new());
            }
            let _turn = self.turns.acquire().await;
            dataset.fetch_text(shard, first).await
        };
        let (bytes, text) = try_join(bytes, text).await?;
        Ok(Downloaded { groups, bytes, text })
    }

    async fn fetch_group(&self, dataset: &Dataset, shard: &Shard, group: &Group) -> Result<Bytes> {
        let _turn = self.turns.acquire().await;
        let bytes = dataset.fetch_group(shard, group, self.sampling.latent > 0).await?;
        self.bytes.fetch_add(bytes.len() as u64, Relaxed);
        Ok(bytes)
    }
}

impl SharedGroup {
    pub fn new(dataset: &Dataset, place_in_mixture: usize, shard: usize, groups: Range<usize>) -> SharedGroup {
        let (requested, download, decoded, images) = Default::default();
        SharedGroup { dataset: dataset.clone(), place_in_mixture, shard, groups, requested, download, decoded, images }
    }

    pub fn request(&self, downloads: &Arc<Downloads>) {
        if self.requested.replace(true) {
            return;
        }
        let (dataset, downloads) = (self.dataset.clone(), downloads.clone());
        let (shard, groups) = (self.shard, self.groups.clone());
        let download = async move { downloads.fetch(&dataset, &dataset.manifest().shards[shard], groups).await };
        let (task, handle) = download.remote_handle();
        tokio::spawn(task);
        self.download.set(Some(handle));
    }

    /// The sample that starts at a row. Its images are requested.
    pub async fn sample(&self, row: usize, downloads: &Arc<Downloads>) -> Result<Drawn> {
        let sampling = downloads.sampling;
        if let Some(download) = self.download.take() {
            let decoded = self.decode(download.await?, sampling).await?;
            self.decoded.get_or_init(|| decoded);
        }
        let (sample, shown) = match self.decoded.get().expect("a group is requested when its step is planned") {
            Decoded::Blocks(blocks) => {
                (blocks.sample(row, sampling.blocks), blocks.images(row, sampling.blocks).collect())
            }
            Decoded::Nodes(nodes) => (nodes.sample(row, sampling.blocks), Vec::new()),
        };
        let request = |located| Some(self.request_images(located, sampling.images?, downloads));
        let images = shown.into_iter().filter_map(request).collect();
        if sampling.blocks == 1 {
            self.images.take();
        }
        Ok(Drawn { sample: Sample { dataset: self.place_in_mixture, ..sample }, shard: self.shard, images })
    }

    fn request_images(&self, located: &Located, input: ImageInput, downloads: &Arc<Downloads>) -> ImageDownload {
        let start = || {
            let (dataset, downloads) = (self.dataset.clone(), downloads.clone());
            let (shard, located) = (self.shard, located.clone());
            let download = async move {
                let _turn = downloads.turns.acquire().await;
                let jpegs = dataset.fetch_images(&dataset.manifest().shards[shard], &located, input).await?;
                downloads.bytes.fetch_add(jpegs.bytes() as u64, Relaxed);
                Ok(jpegs)
            };
            let (task, handle) = download.remote_handle();
            tokio::spawn(task);
            handle.shared()
        };
        self.images.borrow_mut().entry(located.frame).or_insert_with(start).clone()
    }

    async fn decode(&self, Downloaded { groups, bytes, text }: Downloaded, sampling: Sampling) -> Result<Decoded> {
        let dataset = &self.dataset;
        let shard = &dataset.manifest().shards[self.shard];
        if let Some(decode) = sampling.nodes.filter(|_| dataset.has_nodes()) {
            return decode(dataset, shard, &shard.groups[self.groups.clone()], &bytes).await.map(Decoded::Nodes);
        }
        let decode = |(&at, bytes): (&usize, _)| dataset.decode(shard, &shard.groups[at], bytes, sampling.latent > 0);
        let rows = groups.iter().zip(&bytes).map(decode).collect::<Result<Vec<_>>>()?;
        let blocks = Blocks::of(dataset, shard, &shard.groups[groups[0]], &Vec::from_iter(&rows), sampling);
        Ok(Decoded::Blocks(blocks.with_text(text).into()))
    }
}
