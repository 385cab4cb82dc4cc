//! What computed an attempt. The same bits take the same build on the same kind of processor.

use std::fs::File;
use std::io::{BufRead, BufReader};

use serde::{Deserialize, Serialize};

use crate::Hardware;
use crate::hardware::gpu_model;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Program {
    pub version: String,
    /// The CRC-32 of the binary.
    pub build: Option<String>,
    pub processor: Option<String>,
}

impl Program {
    pub fn current(hardware: Hardware) -> Program {
        let processor = if hardware.gpus > 0 { gpu_model(0).map(|(name, _)| name) } else { cpu_model() };
        Program { version: env!("CARGO_PKG_VERSION").into(), build: build().ok(), processor }
    }
}

fn build() -> std::io::Result<String> {
    let (mut binary, mut checksum) =
        (BufReader::with_capacity(1 << 18, File::open("/proc/self/exe")?), crc32fast::Hasher::new());
    while !binary.fill_buf()?.is_empty() {
        checksum.update(binary.buffer());
        binary.consume(binary.buffer().len());
    }
    Ok(format!("{:08x}", checksum.finalize()))
}

fn cpu_model() -> Option<String> {
    let mut lines = BufReader::new(File::open("/proc/cpuinfo").ok()?).lines().map_while(Result::ok);
    lines.find_map(|line| Some(line.strip_prefix("model name")?.split_once(':')?.1.trim().into()))
}
