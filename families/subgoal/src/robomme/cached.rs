//! Features and tracks that other programs have made, such as Eagle and CoTracker: a safetensors file an episode.

use std::collections::HashMap;

use bytes::Bytes;
use half::slice::HalfFloatSliceExt;
use image::RgbImage;
use lockstep_dataset::manifest::{Shard, hash_of};
use lockstep_dataset::nodes::STRIDE;
use lockstep_dataset::row_groups::halves;
use lockstep_dataset::{Encoder, MAX_TOKENS, TextEncoder, TextEncoding};
use lockstep_store::{Result, Store, invalid, require};
use safetensors::Dtype;
use safetensors::tensor::Metadata;

use crate::nodes::{ENTITIES, GRID, NodeFeatures, Point, SLOTS, Words};

const MAX_HEADER_BYTES: u64 = 1 << 20;
const MAX_WIDTH: usize = 16_384;

pub struct Cache {
    store: Store,
    provenance: Provenance,
}

/// What all files must agree on.
#[derive(Debug, PartialEq)]
struct Provenance {
    vision: String,
    tracker: String,
    text: String,
    vision_width: usize,
    text_width: usize,
}

struct FeatureFile<'a> {
    store: &'a Store,
    key: String,
    header: Metadata,
    /// Where the values begin.
    start: u64,
}

pub struct EpisodeFeatures {
    front: Bytes,
    wrist: Bytes,
    tracks: Vec<Point>,
    visible: Bytes,
}

/// An instruction's tokens are those in its first episode's file. Phrases have none there, and are taken as words.
pub struct InstructionTokens<'a> {
    cache: &'a Cache,
    episodes: HashMap<String, u64>,
}

impl Cache {
    pub fn open(url: &str) -> Result<Cache> {
        let store = Store::open(url)?;
        let is_episode = |key: &str| key.starts_with("episode_") && key.ends_with(".safetensors");
        let first = store.list("")?.into_iter().find(|file| is_episode(&file.key));
        let none = || invalid!("{} has no file such as episode_000000.safetensors", store.url(""));
        let provenance = FeatureFile::open(&store, first.ok_or_else(none)?.key)?.provenance()?;
        Ok(Cache { store, provenance })
    }

    pub fn encoder(&self) -> Encoder {
        let Provenance { vision, tracker, vision_width, .. } = &self.provenance;
        let identity = format!("precomputed-{vision}+{tracker}/{STRIDE}");
        Encoder { name: "precomputed".into(), identity, latent: [*vision_width, GRID, GRID] }
    }

    pub fn instruction_tokens(&self, shards: &[Shard]) -> InstructionTokens<'_> {
        let episodes = shards.iter().rev().map(|shard| (shard.task.clone(), shard.episode)).collect();
        InstructionTokens { cache: self, episodes }
    }

    fn file(&self, id: u64) -> Result<FeatureFile<'_>> {
        let file = FeatureFile::open(&self.store, format!("episode_{id:06}.safetensors"))?;
        let (own, usual) = (file.provenance()?, &self.provenance);
        require!(own == *usual, "{} is by {own:?}, and the first file by {usual:?}; make all alike", file.url());
        Ok(file)
    }

    pub fn episode(&self, id: u64, nodes: usize) -> Result<EpisodeFeatures> {
        let file = self.file(id)?;
        let shape = [nodes, SLOTS, self.provenance.vision_width];
        require!(file.text()?.iter().all(|value| value.is_finite()), "the text of {} is not finite", file.url());
        let tracks = file.read("tracks", Dtype::F32, &[nodes, ENTITIES, 2])?;
        let tracks: Vec<f32> = tracks.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect();
        require!(tracks.iter().all(|pixel| pixel.is_finite()), "the tracks of {} are not finite", file.url());
        require!(tracks.iter().any(|&pixel| pixel > 2.0), "the tracks of {} are not in pixels; scale them", file.url());
        Ok(EpisodeFeatures {
            front: file.read("front", Dtype::F16, &shape)?,
            wrist: file.read("wrist", Dtype::F16, &shape)?,
            tracks: tracks.as_chunks().0.into(),
            visible: file.read("visible", Dtype::U8, &[nodes, ENTITIES])?,
        })
    }
}

impl<'a> FeatureFile<'a> {
    fn open(store: &'a Store, key: String) -> Result<FeatureFile<'a>> {
        let url = store.url(&key);
        let start = store.get_range(&key, 0..MAX_HEADER_BYTES)?;
        let start = start.ok_or_else(|| invalid!("{url} is missing; compute it"))?;
        let header =
            start.split_first_chunk().and_then(|(length, rest)| rest.get(..u64::from_le_bytes(*length) as usize));
        let read = header.and_then(|header| Some((serde_json::from_slice(header).ok()?, 8 + header.len() as u64)));
        let (header, start) = read.ok_or_else(|| invalid!("{url} is not a safetensors file; write it again"))?;
        Ok(FeatureFile { store, key, header, start })
    }

    fn url(&self) -> String {
        self.store.url(&self.key)
    }

    fn provenance(&self) -> Result<Provenance> {
        let url = self.url();
        let named = |key: &str| {
            let name = self.header.metadata().as_ref().and_then(|all| all.get(key)).cloned();
            name.ok_or_else(|| invalid!("{url} has no {key:?} in its metadata; add it"))
        };
        let width = |name: &str| {
            let width = self.header.info(name).and_then(|info| info.shape.last().copied());
            let absent = || invalid!("{url} has no tensor {name} that is 1 to {MAX_WIDTH} wide; add it");
            width.filter(|width| (1..=MAX_WIDTH).contains(width)).ok_or_else(absent)
        };
        let stride = named("stride")?;
        require!(stride == STRIDE.to_string(), "{url} has a stride of {stride}; give a node every {STRIDE} frames");
        let (vision_width, text_width) = (width("front")?, width("text")?);
        let (vision, tracker, text) = (named("vision")?, named("tracker")?, named("text")?);
        Ok(Provenance { vision, tracker, text, vision_width, text_width })
    }

    fn text(&self) -> Result<Vec<f32>> {
        let shape = self.header.info("text").map_or(Vec::new(), |info| info.shape.clone());
        let is_usable = matches!(shape[..], [1..=MAX_TOKENS, _]);
        require!(is_usable, "the text of {} is {shape:?}; give 1 to {MAX_TOKENS} rows of tokens", self.url());
        Ok(Vec::from_iter(halves(&self.read("text", Dtype::F16, &shape)?)).to_f32_vec())
    }

    fn read(&self, name: &str, dtype: Dtype, shape: &[usize]) -> Result<Bytes> {
        let url = self.url();
        let info = self.header.info(name);
        let found = info.map_or("missing".into(), |info| format!("{:?} {:?}", info.dtype, info.shape));
        let Some(info) = info.filter(|info| info.dtype == dtype && info.shape == shape) else {
            return Err(invalid!("{name} in {url} is {found}, and must be {dtype:?} {shape:?}"));
        };
        let (from, to) = info.data_offsets;
        let bytes = self.store.get_range(&self.key, self.start + from as u64..self.start + to as u64)?;
        let is_whole = |bytes: &Bytes| 8 * bytes.len() == dtype.bitsize() * shape.iter().product::<usize>();
        bytes.filter(is_whole).ok_or_else(|| invalid!("{url} is cut short; write it again"))
    }
}

impl EpisodeFeatures {
    pub fn hash(&self) -> String {
        hash_of(&([&self.front, &self.wrist, &self.visible].map(|bytes| crc32fast::hash(bytes)), &self.tracks))
    }

    /// Those of the node of this number.
    pub fn features(&self, node: usize, image: RgbImage) -> NodeFeatures {
        let length = self.front.len() / (self.visible.len() / ENTITIES);
        let [front, wrist] = [&self.front, &self.wrist].map(|all| halves(&all[node * length..][..length]).collect());
        let entities = node * ENTITIES..(node + 1) * ENTITIES;
        let visible = self.visible[entities.clone()].iter().map(|&shows| shows > 0).collect();
        let tracks = self.tracks[entities].into();
        NodeFeatures { front, wrist, tracks, visible, image }
    }
}

impl TextEncoder for InstructionTokens<'_> {
    fn encoding(&self) -> TextEncoding {
        let Provenance { text, text_width, .. } = &self.cache.provenance;
        TextEncoding { identity: format!("precomputed-{text}"), width: *text_width }
    }

    fn encode(&self, texts: &[String]) -> Result<Vec<Vec<f32>>> {
        let encode = |text: &String| match self.episodes.get(text) {
            Some(&id) => self.cache.file(id)?.text(),
            None => Ok(Words { width: self.cache.provenance.text_width }.encode(std::slice::from_ref(text))?.concat()),
        };
        texts.iter().map(encode).collect()
    }
}
