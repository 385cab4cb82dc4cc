//! From a Zarr array's chunks, each in a file of its own or in a shard, to its rows.

use std::fmt::Display;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use lockstep_store::{Error, Result, invalid};
use serde_json::Value;

use super::codecs;
use super::fields::{Fault, part, word};
use super::metadata::{DOCUMENTS, Metadata, Sharding, Storage};
use super::objects::Objects;
use crate::import::recording::Cache;
use crate::import::recording::array::{Array, Data, Element, MAX_BYTES, count, unsupported};
use crate::workers::workers;

const CURE: &str = "store it again from Python, with Blosc's lz4 or zstd";
/// What a shard's index gives for a chunk that holds only the fill value.
const EMPTY: [u64; 2] = [u64::MAX; 2];

struct Chunks {
    objects: Arc<Objects>,
    /// The array's folder.
    key: String,
    shape: Vec<usize>,
    element: Element,
    storage: Storage,
    fills: bool,
    /// Neighbouring episodes share chunks. `None` stands for one that holds only the fill value.
    decoded: Cache<Option<Vec<u8>>>,
    /// The offset and the length of each chunk of a shard. It is empty if the shard is not there.
    indices: Cache<Vec<[u64; 2]>>,
}

/// `None` unless the folder `key` is an array. With `fills`, a missing file holds the fill value.
pub fn open(objects: &Arc<Objects>, key: &str, fills: bool) -> Result<Option<Array>> {
    for document in DOCUMENTS.map(|document| format!("{key}/{document}")) {
        let Some(bytes) = objects.get(&document)? else { continue };
        let unreadable = || invalid!("{} is cut short, or is not Zarr's metadata; restore it", objects.name(&document));
        let document: Value = serde_json::from_slice(&bytes).map_err(|_| unreadable())?;
        if document["node_type"] == "group" {
            break;
        }
        let Metadata { shape, element, storage } = Metadata::parse(&document).ok_or_else(unreadable)?;
        let name = objects.name(key);
        let chunk_rows = storage.as_ref().map_or(1, |storage| storage.chunk[0]);
        let data = storage.map_err(|what| unsupported(&name, what, CURE)).map(|storage| -> Box<dyn Data> {
            let (objects, key, shape) = (objects.clone(), key.into(), shape.clone());
            let (decoded, indices) = (Cache::new(1), Cache::new(workers()));
            Box::new(Chunks { objects, key, shape, element, storage, fills, decoded, indices })
        });
        return Ok(Some(Array { name, shape, element, chunk_rows, data }));
    }
    Ok(None)
}

impl Data for Chunks {
    fn bytes(&self, rows: Range<usize>) -> Result<Vec<u8>> {
        let Storage { chunk, fill, .. } = &self.storage;
        let size = self.element.size();
        let (row_shape, slab_shape) = (&self.shape[1..], &chunk[1..]);
        let (row_bytes, slab_bytes) = (size * count(row_shape), size * count(slab_shape));
        let mut bytes = fill.repeat(rows.len() * row_bytes / fill.len());
        let across = Vec::from_iter(row_shape.iter().zip(slab_shape).map(|(length, own)| length.div_ceil(*own)));
        for (band, own) in self.bands(&rows) {
            for place in (0..count(&across)).map(|index| coordinates(index, &across)) {
                let decoded = self.chunk(&[&[band], &place[..]].concat())?;
                let Some(decoded) = &*decoded else { continue };
                for row in own.clone() {
                    let from = &decoded[row % chunk[0] * slab_bytes..][..slab_bytes];
                    let to = &mut bytes[(row - rows.start) * row_bytes..][..row_bytes];
                    copy((from, slab_shape), (to, row_shape), &place);
                }
            }
        }
        Ok(bytes)
    }

    fn texts(&self, rows: Range<usize>) -> Result<Vec<String>> {
        let chunk = &self.storage.chunk;
        let mut texts = Vec::new();
        for (band, own) in self.bands(&rows) {
            let place = Vec::from_iter(std::iter::once(band).chain(chunk[1..].iter().map(|_| 0)));
            let decoded = self.chunk(&place)?;
            let all = decoded.as_deref().map(|bytes| split_texts(bytes, count(chunk))).transpose();
            let all = all.map_err(|fault| self.damaged(&self.key, fault))?;
            let text = |row: usize| all.as_ref().map_or(&[][..], |all| all[row % chunk[0] * count(&chunk[1..])]);
            texts.extend(own.map(|row| String::from_utf8_lossy(text(row)).into()));
        }
        Ok(texts)
    }
}

impl Chunks {
    /// The first coordinate of the chunks that hold some of `rows`, each with those rows.
    fn bands(&self, rows: &Range<usize>) -> impl Iterator<Item = (usize, Range<usize>)> {
        let step = self.storage.chunk[0];
        let own = move |band: usize| (band, rows.start.max(band * step)..rows.end.min((band + 1) * step));
        (rows.start / step..rows.end.div_ceil(step)).map(own)
    }

    fn file(&self, place: &[usize]) -> String {
        let Storage { prefix, separator, .. } = &self.storage;
        format!("{}/{prefix}{}", self.key, Vec::from_iter(place.iter().map(usize::to_string)).join(separator))
    }

    fn chunk(&self, place: &[usize]) -> Result<Arc<Option<Vec<u8>>>> {
        self.decoded.get(&self.file(place), || {
            let (file, stored) = match &self.storage.sharding {
                Some(sharding) => self.stored_in_shard(sharding, place)?,
                None => {
                    let file = self.file(place);
                    let stored = self.present(&file, self.objects.get(&file)?)?;
                    (file, stored)
                }
            };
            stored.map(|stored| self.decode(&stored).map_err(|fault| self.damaged(&file, fault))).transpose()
        })
    }

    fn decode(&self, stored: &[u8]) -> Result<Vec<u8>, Fault> {
        let Storage { chunk, codecs, .. } = &self.storage;
        if self.element == Element::Text {
            return codecs::decode(codecs, stored, MAX_BYTES);
        }
        let size = self.element.size() * count(chunk);
        // A checksum, or one compressor inside another, adds to it.
        let decoded = codecs::decode(codecs, stored, 2 * size + 1024)?;
        if decoded.len() == size {
            Ok(decoded)
        } else {
            Err(format!("it gives {} of {size} bytes", decoded.len()).into())
        }
    }

    /// The shard's key, and the chunk's bytes unless it is empty.
    fn stored_in_shard(&self, sharding: &Sharding, place: &[usize]) -> Result<(String, Option<Bytes>)> {
        let axes = || place.iter().zip(&sharding.chunks);
        let file = self.file(&Vec::from_iter(axes().map(|(at, chunks)| at / chunks)));
        let index = self.indices.get(&file, || self.index(sharding, &file))?;
        let entry = index.get(axes().fold(0, |entry, (at, chunks)| entry * chunks + at % chunks));
        let Some(&[start, length]) = entry.filter(|entry| **entry != EMPTY) else { return Ok((file, None)) };
        let end = start.checked_add(length).filter(|_| length <= 2 * MAX_BYTES as u64);
        let bytes = end.map(|end| self.objects.get_range(&file, start..end)).transpose()?.flatten();
        let bytes = bytes.filter(|bytes| bytes.len() as u64 == length);
        let bytes = bytes.ok_or_else(|| self.damaged(&file, "its index points outside it"))?;
        Ok((file, Some(bytes)))
    }

    fn index(&self, sharding: &Sharding, file: &str) -> Result<Vec<[u64; 2]>> {
        let Some(size) = self.present(file, self.objects.size(file)?)? else { return Ok(Vec::new()) };
        let length = 16 * count(&sharding.chunks) + 4 * sharding.index_codecs.len();
        let start = if sharding.is_index_first { 0 } else { size.saturating_sub(length as u64) };
        let stored = self.objects.get_range(file, start..start + length as u64)?.unwrap_or_default();
        let bytes = part(&stored, 0, length).and_then(|stored| codecs::decode(&sharding.index_codecs, stored, length));
        let bytes = bytes.map_err(|fault| self.damaged(file, fault))?;
        Ok(bytes.as_chunks().0.as_chunks().0.iter().map(|entry| entry.map(u64::from_le_bytes)).collect())
    }

    /// Nothing tells a chunk that was lost from one that was never written.
    fn present<T>(&self, file: &str, found: Option<T>) -> Result<Option<T>> {
        match found {
            None if !self.fills => Err(invalid!(
                "{} is missing; restore it, or give --fill-missing-chunks if it held only the fill value, which zarr 3 \
                 does not write",
                self.objects.name(file)
            )),
            found => Ok(found),
        }
    }

    fn damaged(&self, file: &str, fault: impl Display) -> Error {
        invalid!("{} is cut short or damaged ({fault}); restore it", self.objects.name(file))
    }
}

/// The place in a grid that has this index in C order.
fn coordinates(mut index: usize, grid: &[usize]) -> Vec<usize> {
    let mut place = vec![0; grid.len()];
    for (at, length) in place.iter_mut().zip(grid).rev() {
        (*at, index) = (index % length, index / length);
    }
    place
}

/// Copies the part of a chunk at `place` that lies within the array. Both come with their shapes.
fn copy((from, chunk): (&[u8], &[usize]), (to, shape): (&mut [u8], &[usize]), place: &[usize]) {
    if chunk == shape {
        return to.copy_from_slice(from);
    }
    let (from_step, to_step) = (from.len() / chunk[0], to.len() / shape[0]);
    let to = &mut to[place[0] * chunk[0] * to_step..];
    if chunk[1..] == shape[1..] {
        let length = from.len().min(to.len());
        return to[..length].copy_from_slice(&from[..length]);
    }
    for (from, to) in from.chunks_exact(from_step).zip(to.chunks_exact_mut(to_step)) {
        copy((from, &chunk[1..]), (to, &shape[1..]), &place[1..]);
    }
}

/// A chunk of text has its number of texts, and then each one's length and bytes.
fn split_texts(bytes: &[u8], texts: usize) -> Result<Vec<&[u8]>, Fault> {
    let mut at = 4;
    let mut next = || {
        let text = part(bytes, at + 4, word(bytes, at)?)?;
        at += 4 + text.len();
        Ok(text)
    };
    (0..texts).map(|_| next()).collect()
}
