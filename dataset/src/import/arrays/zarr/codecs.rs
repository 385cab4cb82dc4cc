//! The compressors of Zarr's chunks.

use std::io::Read;

use flate2::read::{MultiGzDecoder, ZlibDecoder};
use serde_json::Value;

use super::blosc;
use super::fields::{Fault, word};

#[derive(Clone, Copy, PartialEq)]
pub enum Codec {
    Blosc,
    Zstd,
    Gzip,
    Zlib,
    Lz4,
    Crc32c,
}

impl Codec {
    /// The error names a codec that is not among these.
    pub fn named(name: &str, configuration: &Value) -> Result<Codec, String> {
        match name.trim_start_matches("numcodecs.") {
            "blosc" => match configuration["cname"].as_str().unwrap_or("lz4") {
                "lz4" | "lz4hc" | "zlib" | "zstd" => Ok(Codec::Blosc),
                other => Err(format!("Blosc's {other}")),
            },
            "zstd" => Ok(Codec::Zstd),
            "gzip" => Ok(Codec::Gzip),
            "zlib" => Ok(Codec::Zlib),
            "lz4" => Ok(Codec::Lz4),
            "crc32c" if configuration["location"] != "start" => Ok(Codec::Crc32c),
            _ => Err(format!("the codec {name}")),
        }
    }

    /// Gives at most `most` bytes.
    fn decode(self, bytes: &[u8], most: usize) -> Result<Vec<u8>, Fault> {
        let all_of = |from: &mut dyn Read| {
            let mut decoded = Vec::new();
            from.take(most as u64).read_to_end(&mut decoded)?;
            Ok(decoded)
        };
        match self {
            Codec::Blosc => blosc::decode(bytes, most),
            Codec::Zstd => all_of(&mut zstd::Decoder::with_buffer(bytes)?),
            Codec::Gzip => all_of(&mut MultiGzDecoder::new(bytes)),
            Codec::Zlib => all_of(&mut ZlibDecoder::new(bytes)),
            Codec::Lz4 => {
                let mut decoded = vec![0; word(bytes, 0)?.min(most)];
                let length = lz4_flex::block::decompress_into(&bytes[4..], &mut decoded)?;
                decoded.truncate(length);
                Ok(decoded)
            }
            Codec::Crc32c => match bytes.split_last_chunk() {
                Some((data, sum)) if crc32c::crc32c(data) == u32::from_le_bytes(*sum) => Ok(data.to_vec()),
                _ => Err("its checksum is wrong".into()),
            },
        }
    }
}

/// Undoes `codecs`, none of which may give more than `most` bytes.
pub fn decode(codecs: &[Codec], bytes: &[u8], most: usize) -> Result<Vec<u8>, Fault> {
    match codecs.split_last() {
        Some((last, [])) => last.decode(bytes, most),
        Some((last, earlier)) => decode(earlier, &last.decode(bytes, most)?, most),
        None => Ok(bytes.to_vec()),
    }
}
