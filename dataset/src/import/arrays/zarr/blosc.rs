//! Blosc 1, Zarr 2's usual compressor: blocks whose bytes or bits are sorted by their place in an element, and then
//! compressed by another codec.

use std::io::Read;

use flate2::read::ZlibDecoder;

use super::fields::{Fault, part, word};

const HEADER_BYTES: usize = 16;
const BYTE_SHUFFLE: u8 = 0x01;
const UNCOMPRESSED: u8 = 0x02;
const BIT_SHUFFLE: u8 = 0x04;
const UNSPLIT: u8 = 0x10;
/// A whole block has a stream for each byte of an element, if that has at most so many and the block enough elements.
const MOST_STREAMS: usize = 16;
const FEWEST_SPLIT_ELEMENTS: usize = 128;

/// Refuses more than `most` bytes.
pub fn decode(bytes: &[u8], most: usize) -> Result<Vec<u8>, Fault> {
    let (size, block_size, stored) = (word(bytes, 4)?, word(bytes, 8)?, word(bytes, 12)?);
    let (flags, element) = (bytes[2], usize::from(bytes[3]));
    if bytes.len() < stored {
        return Err(format!("it has {} of its {stored} bytes", bytes.len()).into());
    }
    if size > most || block_size == 0 || element == 0 {
        return Err("its header is not Blosc's".into());
    }
    if flags & UNCOMPRESSED != 0 {
        return Ok(part(bytes, HEADER_BYTES, size)?.to_vec());
    }
    let mut decoded = vec![0; size];
    let mut buffer = vec![0; block_size.min(size)];
    for (index, block) in decoded.chunks_mut(block_size).enumerate() {
        let elements = block.len() / element;
        let is_split = flags & UNSPLIT == 0
            && block.len() == block_size
            && element <= MOST_STREAMS
            && elements >= FEWEST_SPLIT_ELEMENTS;
        let shuffled = &mut buffer[..block.len()];
        let mut at = word(bytes, HEADER_BYTES + 4 * index)?;
        for stream in shuffled.chunks_exact_mut(if is_split { elements } else { block.len() }) {
            let length = word(bytes, at)?;
            decompress(flags >> 5, part(bytes, at + 4, length)?, stream)?;
            at += 4 + length;
        }
        // What is not shuffled, such as the bytes after the last whole element, stays in its place.
        block.copy_from_slice(shuffled);
        let whole = elements * element;
        if flags & BYTE_SHUFFLE != 0 && element > 1 && elements > 0 {
            unshuffle_bytes(&shuffled[..whole], block, element);
        } else if flags & BIT_SHUFFLE != 0 && elements.is_multiple_of(8) && elements > 0 {
            unshuffle_bits(&shuffled[..whole], block, element);
        }
    }
    Ok(decoded)
}

fn decompress(codec: u8, bytes: &[u8], stream: &mut [u8]) -> Result<(), Fault> {
    let length = match codec {
        _ if bytes.len() == stream.len() => {
            stream.copy_from_slice(bytes);
            bytes.len()
        }
        1 => lz4_flex::block::decompress_into(bytes, stream)?,
        3 => ZlibDecoder::new(bytes).read_exact(stream).map(|()| stream.len())?,
        4 => zstd::bulk::decompress_to_buffer(bytes, stream)?,
        _ => return Err("its codec is not the array's".into()),
    };
    if length == stream.len() { Ok(()) } else { Err("a block ends early".into()) }
}

/// `from` has the first byte of each element, then the second of each, and so on.
fn unshuffle_bytes(from: &[u8], to: &mut [u8], element: usize) {
    for (place, plane) in from.chunks_exact(from.len() / element).enumerate() {
        to[place..].iter_mut().step_by(element).zip(plane).for_each(|(to, &byte)| *to = byte);
    }
}

/// Each plane of [`unshuffle_bytes`] has the lowest bit of each of its bytes, then the next bit of each, and so on.
fn unshuffle_bits(from: &[u8], to: &mut [u8], element: usize) {
    let groups = from.len() / element / 8;
    for (place, plane) in from.chunks_exact(8 * groups).enumerate() {
        for (group, eight) in to.chunks_exact_mut(8 * element).enumerate() {
            let bits = u64::from_le_bytes(std::array::from_fn(|bit| plane[bit * groups + group]));
            let bytes = transposed(bits).to_le_bytes();
            eight.chunks_exact_mut(element).zip(bytes).for_each(|(to, byte)| to[place] = byte);
        }
    }
}

/// Of a matrix of 8 × 8 bits, by swapping the corners of squares of 2, 4 and 8.
fn transposed(mut bits: u64) -> u64 {
    for (shift, mask) in [(7, 0x00aa_00aa_00aa_00aa), (14, 0x0000_cccc_0000_cccc), (28, 0x0000_0000_f0f0_f0f0)] {
        let swapped = (bits ^ (bits >> shift)) & mask;
        bits ^= swapped ^ (swapped << shift);
    }
    bits
}
