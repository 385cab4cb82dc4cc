//! Shards as any Parquet reader sees them, without the manifest or the crate's own decoder.

use std::collections::BTreeMap;
use std::fs::File;

use arrow_array::cast::AsArray;
use arrow_array::types::{Float32Type, Int64Type};
use half::f16;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;

use crate::Made;

pub struct Block {
    pub latent: Vec<f32>,
    pub state: Vec<f32>,
    pub action: Vec<f32>,
    pub future_state: Vec<f32>,
    pub touch: Vec<f32>,
}

/// By episode and anchor.
pub fn blocks(made: &Made) -> BTreeMap<(u64, u64), Block> {
    let mut blocks = BTreeMap::new();
    for path in made.files("shards") {
        for batch in ParquetRecordBatchReaderBuilder::try_new(File::open(path).unwrap()).unwrap().build().unwrap() {
            let batch = batch.unwrap();
            for row in 0..batch.num_rows() {
                let number = |name: &str| batch[name].as_primitive::<Int64Type>().value(row) as u64;
                let list = |name| {
                    let values = batch.column_by_name(name).map(|column| column.as_list::<i32>().value(row));
                    values.map_or(Vec::new(), |values| values.as_primitive::<Float32Type>().values().to_vec())
                };
                let (pairs, _) = batch["latent"].as_binary::<i32>().value(row).as_chunks();
                let latent = pairs.iter().map(|&pair| f16::from_le_bytes(pair).to_f32()).collect();
                let [state, action, future_state, touch] = ["state", "action", "future_state", "touch"].map(list);
                let block = Block { latent, state, action, future_state, touch };
                blocks.insert((number("episode"), number("frame")), block);
            }
        }
    }
    blocks
}

impl Block {
    /// A pixel of the 40×80 tile, from 0 to 255.
    pub fn pixel(&self, y: usize, x: usize) -> [f32; 3] {
        let at = |colour: usize| (16 * colour + 4 * (y % 4) + x % 4) * 200 + y / 4 * 20 + x / 4;
        [0, 1, 2].map(|colour| (self.latent[at(colour)] + 1.0) * 127.5)
    }
}
