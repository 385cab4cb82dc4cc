//! Row groups that are downloaded and decoded once, however many lanes need them.

use std::cell::{Cell, OnceCell};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytes::Bytes;
use futures::FutureExt;
use futures::future::{RemoteHandle, try_join, try_join_all};
use tokio::sync::Semaphore;

use crate::manifest::{Group, Shard};
use crate::nodes::samples::Nodes;
use crate::sample::Blocks;
use crate::text::Tokens;
use crate::{Dataset, LoaderConfig, Result, Sample};

pub(super) struct Downloads {
    pub turns: Semaphore,
    /// Whether a group's instructions come with it.
    pub text: bool,
    pub bytes: AtomicU64,
}

type Download = RemoteHandle<Result<Vec<(Bytes, Vec<Tokens>)>>>;

/// One row group, or all of an episode's.
pub(super) struct SharedGroup {
    dataset: Dataset,
    pub place_in_mixture: usize,
    shard: usize,
    groups: Range<usize>,
    requested: Cell<bool>,
    download: Cell<Option<Download>>,
    decoded: OnceCell<Decoded>,
}

enum Decoded {
    Blocks(Box<Blocks>),
    Nodes(Nodes),
}

impl Downloads {
    async fn fetch(&self, dataset: &Dataset, shard: &Shard, group: &Group) -> Result<(Bytes, Vec<Tokens>)> {
        let _turn = self.turns.acquire().await;
        let text = async { if self.text { dataset.fetch_text(shard, group).await } else { Ok(Vec::new()) } };
        let (bytes, text) = try_join(dataset.fetch_group(shard, group), text).await?;
        self.bytes.fetch_add(bytes.len() as u64, Relaxed);
        Ok((bytes, text))
    }
}

impl SharedGroup {
    pub fn new(dataset: &Dataset, place_in_mixture: usize, shard: usize, groups: Range<usize>) -> SharedGroup {
        let (dataset, (requested, download, decoded)) = (dataset.clone(), Default::default());
        SharedGroup { dataset, place_in_mixture, shard, groups, requested, download, decoded }
    }

    pub fn request(&self, downloads: &Arc<Downloads>) {
        if self.requested.replace(true) {
            return;
        }
        let (dataset, downloads) = (self.dataset.clone(), downloads.clone());
        let (shard, groups) = (self.shard, self.groups.clone());
        let download = async move {
            let shard = &dataset.manifest().shards[shard];
            try_join_all(groups.map(|index| downloads.fetch(&dataset, shard, &shard.groups[index]))).await
        };
        let (task, handle) = download.remote_handle();
        tokio::spawn(task);
        self.download.set(Some(handle));
    }

    pub async fn sample(&self, row: usize, config: &LoaderConfig) -> Result<Sample> {
        if let Some(download) = self.download.take() {
            let decoded = self.decode(download.await?).await?;
            self.decoded.get_or_init(|| decoded);
        }
        Ok(match self.decoded.get().expect("a group is requested when its step is planned") {
            Decoded::Blocks(blocks) => blocks.sample(row, config.blocks, config.width),
            Decoded::Nodes(nodes) => nodes.sample(row, config.blocks),
        })
    }

    async fn decode(&self, downloaded: Vec<(Bytes, Vec<Tokens>)>) -> Result<Decoded> {
        let (dataset, (bytes, text)): (_, (Vec<_>, Vec<_>)) = (&self.dataset, downloaded.into_iter().unzip());
        let shard = &dataset.manifest().shards[self.shard];
        let groups = &shard.groups[self.groups.clone()];
        if dataset.has_nodes() {
            return Nodes::of(dataset, shard, groups, &bytes).await.map(Decoded::Nodes);
        }
        Ok(Decoded::Blocks(Blocks::of(dataset, dataset.decode(shard, &groups[0], &bytes[0])?, text.concat()).into()))
    }
}
